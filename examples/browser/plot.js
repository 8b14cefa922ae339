// Draws the last seconds of a run: the waveform, the probability of speech, and the segments.
import { RATE } from "./audio.js";
import { BAR, CHUNK, findSegments } from "./run.js";

/** @import { Run } from "./run.js" */

export const SECONDS_SHOWN = 12;
const MARGIN = 12;
const TITLE_HEIGHT = 28;

/** @param {HTMLCanvasElement} canvas @param {Run} run */
export function draw(canvas, run) {
  const { clientWidth: width, clientHeight: height } = canvas;
  [canvas.width, canvas.height] = [width * devicePixelRatio, height * devicePixelRatio];
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.scale(devicePixelRatio, devicePixelRatio);
  const style = getComputedStyle(canvas);
  const colour = (/** @type {string} */ name) => style.getPropertyValue(`--${name}`);

  const first = Math.max(0, run.length - SECONDS_SHOWN * RATE);
  const x = (/** @type {number} */ sample) =>
    MARGIN + (Math.max(0, sample - first) / (SECONDS_SHOWN * RATE)) * (width - 2 * MARGIN);

  /** A lane's title, and its key at the right. @param {number} top @param {string} title @param {string[][]} key */
  function heading(top, title, key) {
    pen.font = `600 12px ${style.fontFamily}`;
    pen.fillStyle = colour("text");
    pen.fillText(title, MARGIN, top + 19);
    pen.font = `12px ${style.fontFamily}`;
    let left = width - MARGIN;
    for (const [label, name] of key.toReversed()) {
      left -= pen.measureText(label).width;
      pen.fillStyle = colour("quiet");
      pen.fillText(label, left, top + 19);
      pen.fillStyle = colour(name);
      pen.fillRect(left - 13, top + 10, 9, 9);
      left -= 23;
    }
    return top + TITLE_HEIGHT;
  }

  /** @param {number[]} values @param {number} step In samples. @param {(value: number) => number} y */
  function points(values, step, y) {
    const start = Math.floor(first / step);
    return values.slice(start).map((value, index) => [x((start + index + 0.5) * step), y(value)]);
  }

  /** @param {number[][]} corners */
  function path(corners) {
    pen.beginPath();
    for (const [left, top] of corners) pen.lineTo(left, top);
  }

  const segmentsTop = height - 84;
  const probabilityTop = segmentsTop * 0.52;

  // The waveform, scaled to the loudest moment in view.
  let top = heading(0, "Waveform", [
    ["original", "input"],
    ["denoised", "accent"],
  ]);
  const middle = (top + probabilityTop) / 2;
  const scale = (middle - top) / Math.max(0.1, ...run.peaks.samples.slice(first / BAR));
  for (const [name, peaks] of Object.entries({
    input: run.peaks.samples,
    accent: run.peaks.cleaned.slice(1),
  })) {
    const upper = points(peaks, BAR, (peak) => Math.max(top, middle - peak * scale - 0.5));
    path([...upper, ...upper.map(([left, y]) => [left, 2 * middle - y]).reverse()]);
    pen.fillStyle = colour(name);
    pen.fill();
  }

  // The probability, with the threshold dashed.
  const key = [
    ["correct", "right"],
    ["mistaken", "wrong"],
  ];
  top = heading(probabilityTop, "Speech probability", run.hasMistakes ? key : []);
  const y = (/** @type {number} */ probability) => segmentsTop - probability * (segmentsTop - top);
  pen.strokeStyle = colour("input");
  pen.setLineDash([4, 4]);
  path([
    [MARGIN, y(0.5)],
    [width - MARGIN, y(0.5)],
  ]);
  pen.stroke();
  pen.setLineDash([]);
  pen.lineJoin = "round";
  pen.lineWidth = 1.5;
  const rows = Object.entries({
    right: run.right,
    ...(run.hasMistakes && { wrong: run.probabilities }),
  });
  path([[x(first), y(0)], ...points(run.right, CHUNK, y), [x(run.length), y(0)]]);
  pen.fillStyle = `${colour("right")}22`; // nearly transparent
  pen.fill();
  for (const [name, probabilities] of rows) {
    path(points(probabilities, CHUNK, y));
    pen.strokeStyle = colour(name);
    pen.stroke();
  }

  // The segments: one row for the correct stream, and one for the mistaken.
  top = heading(segmentsTop, "Segments", []);
  const rowHeight = 30 / rows.length;
  for (const [row, [name, probabilities]] of rows.entries()) {
    pen.fillStyle = colour(name);
    pen.beginPath();
    for (const [start, end] of findSegments(probabilities).filter(([, end]) => end > first)) {
      pen.roundRect(x(start), top + row * rowHeight, x(end) - x(start), rowHeight - 3, 4);
    }
    pen.fill();
  }

  pen.fillStyle = colour("quiet");
  for (let second = 2 * Math.ceil(first / RATE / 2); x(second * RATE) < width - 40; second += 2) {
    pen.fillText(`${second} s`, x(second * RATE), height - 9);
  }
}
