import numpy as np
import onnx

from helpers import needs_node, page_script, parse, snippet, unavailable


def test_it_measures_each_output_in_a_browser(tmp_path):
    drive = page_script("drive")
    program = drive.find_chromium() or unavailable("Chromium is not on the PATH.")
    model = parse("""g (float[2, 8] x, int64 at) => (float[8] row, float[2, 8] noise) {
        curved = Tanh(x)  row = Gather(curved, at)  noise = RandomNormalLike(x) }""")
    onnx.save(model, tmp_path / "model.onnx")
    feeds = {"x": np.linspace(-2, 2, 16, dtype=np.float32).reshape(2, 8), "at": np.array(1)}
    dist = needs_node() / "node_modules" / "onnxruntime-web" / "dist"
    errors = snippet("check_in_browser").errors_in_browser(
        tmp_path / "model.onnx", feeds, dist, executable_path=program, args=drive.QUIET
    )
    assert errors["row"] < 1e-6 and errors["noise"] > 0.1  # the noise differs on purpose
