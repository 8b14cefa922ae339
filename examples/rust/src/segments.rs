//! From speech probabilities to stretches of speech, by the rule of Silero's authors.

const STARTS_AT: f64 = 0.5;
const MAY_END_BELOW: f64 = 0.35;
const MIN_SILENCE_MS: usize = 100;
const MIN_SPEECH_MS: usize = 250;
const PAD_MS: usize = 30;

/// `(start, end)` in samples, for audio of `length` samples with one probability a `chunk`.
pub fn find_segments(
    probabilities: &[f32],
    length: usize,
    chunk: usize,
    sample_rate: u32,
) -> Vec<(usize, usize)> {
    let samples = |milliseconds: usize| milliseconds * sample_rate as usize / 1000;
    let mut found = Vec::new();
    let (mut start, mut quiet_since) = (None, None);
    for (index, &probability) in probabilities.iter().enumerate() {
        // Compare in f64, as Python does: 0.35 is a different number in f32.
        let (now, probability) = (index * chunk, f64::from(probability));
        if probability >= STARTS_AT {
            start.get_or_insert(now);
            quiet_since = None;
        } else if let (Some(first), true) = (start, probability < MAY_END_BELOW) {
            let end = *quiet_since.get_or_insert(now);
            if now - end >= samples(MIN_SILENCE_MS) {
                found.push((first, end));
                (start, quiet_since) = (None, None);
            }
        }
    }
    if let Some(first) = start {
        found.push((first, length));
    }
    found.retain(|(start, end)| end - start > samples(MIN_SPEECH_MS));
    // Two pads are shorter than the least silence, so segments cannot overlap.
    let pad = samples(PAD_MS);
    let widen = |(start, end): (usize, usize)| (start.saturating_sub(pad), length.min(end + pad));
    found.into_iter().map(widen).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Segments for runs of `(probability, chunks)`, at 16 kHz.
    fn segments(runs: &[(f32, usize)]) -> Vec<(usize, usize)> {
        let probabilities: Vec<f32> = runs.iter().flat_map(|&(p, n)| vec![p; n]).collect();
        find_segments(&probabilities, probabilities.len() * 512, 512, 16_000)
    }

    #[test]
    fn a_short_pause_is_bridged_and_a_long_one_is_not() {
        assert_eq!(segments(&[(0.9, 10), (0.1, 4), (0.9, 10)]), [(0, 12_288)]);
        let apart = [(0, 5600), (7200, 12_800)];
        assert_eq!(segments(&[(0.9, 10), (0.1, 5), (0.9, 10)]), apart);
    }

    #[test]
    fn between_the_thresholds_nothing_changes() {
        assert_eq!(segments(&[(0.4, 20)]), []);
        assert_eq!(segments(&[(0.5, 1), (0.4, 19)]), [(0, 10_240)]);
    }

    #[test]
    fn a_click_is_dropped() {
        assert_eq!(segments(&[(0.9, 7), (0.1, 10)]), []);
        assert_eq!(segments(&[(0.9, 8), (0.1, 10)]), [(0, 4576)]);
    }
}
