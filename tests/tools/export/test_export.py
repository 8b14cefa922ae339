"""`export` on one module of each kind. benchmarks/export.py has many more."""

import dataclasses
import math
import os
import signal
import sys
import threading
import time

import numpy as np
import onnx
import psutil
import pytest

import audionnx as ax
from audionnx.core.state import Trial

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

from audionnx.tools.export import child, search, survey, watch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:Converting a tensor")


class Calls(nn.Module):
    """A module whose forward is `function(self, ...)`."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x, *rest):
        return self.function(self, x, *rest)


def noise(*shape):
    return 0.1 * torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


WAVES = [(noise(1, 200),), (noise(1, 333),)]
FRAMES = [(noise(1, 9, 4),), (noise(1, 14, 4),)]


@pytest.fixture
def only_tracing(monkeypatch):
    """The other ways take seconds to find that they cannot help."""
    monkeypatch.setattr(search, "_routes", lambda *_: [("tracing", search.Exporter.trace)])


def assert_right(result, module, *inputs):
    assert result.verified, result
    with ax.Session(result.model, in_process=True) as session, torch.no_grad():
        for x in inputs:
            (got,) = session.run({"x": x.numpy()}).values()
            np.testing.assert_allclose(got, module(x).numpy(), atol=2e-5, strict=True)


def test_a_complex_spectrum_beside_a_gru_and_pytorch_is_left_alone():
    def denoise(self, x):
        window = torch.hamming_window(32)
        spec = torch.stft(x, 32, 8, window=window, return_complex=True)
        gain = self.rnn(spec.abs().mT)[0].mT
        return torch.istft(torch.polar(gain * spec.abs(), spec.angle()), 32, 8, window=window)

    module = Calls(denoise, rnn=nn.GRU(17, 17, batch_first=True))
    before = dict(vars(torch.Tensor)), dict(vars(F)), math.sqrt, torch.get_rng_state().tolist()
    result = ax.export(module, WAVES)
    assert before == (
        dict(vars(torch.Tensor)),
        dict(vars(F)),
        math.sqrt,
        torch.get_rng_state().tolist(),
    )
    assert module.training
    assert all(parameter.requires_grad for parameter in module.parameters())
    assert_right(result, module, noise(1, 1001))
    assert "complex" in " ".join(result.applied)
    assert b".py" not in result.model.SerializeToString()


def test_attention_and_python_numbers_follow_the_length():
    def attend(self, x):
        n = int(x.shape[1])
        x = F.pad(x, (0, 0, 0, math.ceil(n / 4) * 4 - n)) / (x.abs().max().item() + 1)
        x = x * torch.tensor([n, 1, 2, 3]).clamp(max=50) / (x.data.abs().max() + 50)
        return self.attention(x, x, x)[0] / math.sqrt(len(x[0]))

    module = Calls(attend, attention=nn.MultiheadAttention(4, 2, batch_first=True))
    assert_right(ax.export(module, FRAMES), module, noise(1, 5, 4), 9 * noise(1, 77, 4))


def test_a_count_in_int32_can_end_a_slice(only_tracing):
    module = Calls(lambda _, x: x[:, 1 : (x > -1e9).sum().int().item() // 2])
    assert_right(ax.export(module, WAVES), module, noise(1, 50))


def test_a_module_may_overflow_on_input_far_louder_than_its_examples():
    module = Calls(lambda _, x: torch.fft.irfft(torch.polar((9 * x).exp(), x)))
    assert_right(ax.export(module, FRAMES), module, noise(1, 30, 4))


def test_a_long_length_is_scaled_as_exactly_as_in_python():
    module = Calls(lambda _, x: x[:, : int(x.shape[1] * 0.29)])
    assert_right(ax.export(module, WAVES), module, *(noise(1, n) for n in range(100, 3000, 100)))


def test_branches_on_a_large_hop_and_the_level_become_ifs():
    def branchy(self, x):
        if x.shape[1] % 441 == 0:
            x = x + 1
        if x.abs().max() > 5:
            x = x / 7
        return self.conv(x)

    module = Calls(branchy, conv=nn.Conv1d(1, 1, 64, 64))
    result = ax.export(module, WAVES)
    inputs = [gain * noise(1, n) for n in (882, 883, 441 * 40) for gain in (1, 50)]
    assert_right(result, module, *inputs)
    assert sum(math.prod(weight.dims) for weight in result.model.graph.initializer) < 2 * 64


def test_branches_on_the_batch_and_on_a_far_length():
    def branchy(self, x):
        if x.shape[0] > 6:
            return x - x.mean(0)
        return x.flip(1) if x.shape[1] // 160 > 100 else x + 1

    module = Calls(branchy)
    result = ax.export(module, [(noise(1, 20),), (noise(2, 31),)])
    assert_right(result, module, noise(1, 9), noise(6, 9), noise(7, 50), noise(2, 17_000))


def test_state_goes_into_a_stream_and_the_module_keeps_its_own():
    def step(self, x):
        self.calls += 1
        self.level.mul_(0.5).add_(x.abs().mean())
        y, self.memory = self.rnn(x / self.level, self.memory)
        return y

    rnn = nn.LSTM(4, 3, batch_first=True)
    module = Calls(step, rnn=rnn, memory=None, calls=0, level=torch.ones(1))
    result = ax.export(module, FRAMES)
    assert result.verified, result
    assert (module.memory, module.calls, module.level.item()) == (None, 0, 1)
    assert len(result.state) == 3
    assert ax.find_state(result.model) == result.state
    stream = ax.Stream(result.model)
    for x in (noise(1, n, 4) for n in (3, 1, 20, 7)):
        got = stream.step({"x": x.numpy()})["output"]
        np.testing.assert_allclose(got, module(x).detach(), atol=1e-5)


def test_nested_outputs_and_arguments_that_are_not_tensors():
    @dataclasses.dataclass
    class Scores:
        level: object
        extra: object

    def score(self, x, mode, pair, gain, unused):
        return {"scores": Scores(x * gain + pair[0], [None, x]), "mode": mode, "sum": pair[1] + 1}

    examples = [
        (x, "fast", (x / 2, x / 3), gain, noise(2))
        for (x,), gain in zip(WAVES, (2.0, 3.0), strict=True)
    ]
    result = ax.export(Calls(score), examples)
    assert result.verified, result
    graph = result.model.graph
    assert [one.name for one in graph.input] == [
        "x",
        "input_2_0",
        "input_2_1",
        "input_3",
        "input_4",
    ]
    assert [one.name for one in graph.output] == ["scores_level", "scores_extra_1", "sum"]


def never_taken(self, x):
    if (x[0, 0] - 0.4321).abs() < 1e-6:
        return -x
    return x + 1


def too_far(self, x):
    return -x if x.shape[1] > 10**8 else x + 1


def in_pieces(self, x):
    return torch.cat([x[:, at : at + 10**7].cumsum(1) for at in range(0, x.shape[1], 10**7)], 1)


def through_numpy(self, x):
    return x / float(np.abs(x.numpy()).max() + 1)


def after_many_calls(self, x):
    self.calls += 1
    return x * 2 if self.calls > 1000 else x + 1


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (never_taken, "0.4321"),
        (too_far, "10**8"),
        (in_pieces, "range(0"),
        (through_numpy, "x.numpy()"),
        (after_many_calls, "self.calls > 1000"),
        (lambda _, x: x + int(x.numpy().max() > 1e9), "x.numpy()"),
        (lambda _, x: x + 1e-3 * torch.randn_like(x), "noise"),
        (lambda _, x: x * math.nan, "NaN"),
        (lambda _, x: x[:, :0], "empty"),
        (lambda _, x: torch.special.zeta(x + 2, 1.0), "zeta(x + 2"),
    ],
)
def test_what_cannot_be_shown_right_is_not_verified(function, words, only_tracing):
    result = ax.export(Calls(function, calls=0), WAVES)
    assert not result.verified
    assert words in " ".join(result.remaining)


def peak(x):
    return x.abs().max()


def through_a_view(x):
    kept = torch.zeros(1, 4)
    kept[:, :2].copy_(x[:, :2])
    return kept.max() > 1e3


@pytest.mark.parametrize(
    "is_loud",
    [
        lambda x: x[x > 1e3].numel() > 0,
        lambda x: (x > 1e3).nonzero().shape[0] > 0,
        lambda x: torch.where(x > 1e3)[0].shape[0] > 0,
        lambda x: torch.ones(9)[: (x > 1e3).sum()].shape[0] > 0,
        lambda x: not torch.allclose(x, x.clamp(max=1e3)),
        lambda x: not torch.equal(x, x.clamp(max=1e3)),
        lambda x, scripted=torch.jit.script(peak): scripted(x) > 1e3,  # noqa: B008
        through_a_view,
    ],
)
def test_an_indirect_look_at_the_values_is_noticed(is_loud):
    """Otherwise a branch that no input tips would pass for one on the length, and be verified."""
    watcher = watch.Watch(())

    def forward(x):
        with watcher.watching():
            return -x if is_loud(watch.mark(x)) else x + 1

    torch.jit.trace(forward, noise(1, 20), check_trace=False)
    assert watcher.record.on_values


def test_scripted_state_is_named_with_the_part_to_export():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.memory = nn.RNNCell(200, 2), torch.zeros(1, 2)

        def forward(self, x):
            self.memory = self.cell(x, self.memory)
            return self.memory

    (advice,) = ax.export(torch.jit.script(Wrapper()), WAVES[:1]).remaining
    assert "cannot: memory." in advice
    assert "module.cell(input, hx)" in advice


@pytest.mark.parametrize(
    ("large_bytes", "gain", "spike", "verdict"),
    [
        (10**7, 1.00003, 0, "differs"),
        (0, 1.00003, 0, "matches"),
        (0, 1.0003, 0, "differs"),
        (0, 1, 0.02, "differs"),
    ],
)
def test_only_a_large_model_passes_at_80_db(large_bytes, gain, spike, verdict, monkeypatch):
    monkeypatch.setattr(search, "LARGE_BYTES", large_bytes)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> g (float[n] x) => (float[n] y) {y = Add(x, x)}'
    )
    x = np.ones(50_000, np.float32) + noise(50_000).numpy() / 10
    y = gain * 2 * x
    y[7] *= 1 + spike  # one wrong value, which leaves the SNR above 80 dB
    probe = survey.Probe(Trial(survey.EXAMPLES, [{"x": x}], {}, ""), [{"y": y}], watch.Record())
    assert search._judge(model, survey.Survey(["y"], [], True, [probe]), 60)[0].verdict == verdict


def test_an_assertion_is_no_doubt_and_zeros_are_a_good_enough_example():
    def checked(self, x):
        assert x.abs().max() < 1e9
        return x * x.std().item()

    module = Calls(checked)
    assert_right(
        ax.export(module, [(torch.zeros(1, 9),), (torch.zeros(1, 20),)]), module, noise(1, 50)
    )


@pytest.mark.parametrize(
    ("fault", "words"), [(os.abort, "crashed"), (lambda: time.sleep(60), "raise timeout")]
)
def test_an_exporter_that_aborts_or_hangs_costs_a_message(fault, words, only_tracing, capfd):
    def forward(self, x):
        print("a graph dump")
        return fault() if torch.onnx.is_in_onnx_export() else x + 1

    result = ax.export(Calls(forward), [WAVES[0]], timeout=3)
    assert result.model is None
    assert words in str(result)
    assert "dump" not in capfd.readouterr().out


def test_ctrl_c_leaves_no_process(request):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # off in a background job
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    before = set(psutil.Process().children())
    threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        ax.export(Calls(lambda _, x: time.sleep(60)), WAVES)
    assert set(psutil.Process().children()) <= before


def test_without_fork_a_class_from_a_notebook_is_copied(monkeypatch):
    cell = {"__name__": "__main__", "nn": nn}
    exec("class Net(nn.Sequential):\n def forward(self, x): return self[0](x) + 1", cell)
    module = cell["Net"](nn.utils.parametrizations.weight_norm(nn.Conv1d(1, 1, 3)))
    monkeypatch.setattr(child, "FORKS", False)
    (x,) = WAVES[0]
    assert child.in_child(lambda: module(x).tolist(), 120) == module(x).tolist()


@pytest.mark.parametrize(
    ("module", "examples", "words"),
    [
        (torch.tanh, WAVES, "torch.nn.Module"),
        (nn.Tanh(), WAVES[0], "list of argument tuples"),
        (nn.Tanh(), [], "empty"),
        (nn.Tanh(), [(np.zeros(3),)], "from_numpy"),
        (nn.Tanh(), [(noise(3),), (noise(1, 3),)], "number of axes"),
        (nn.Linear(200, 2), WAVES, "Example 2"),
    ],
)
def test_bad_arguments(module, examples, words):
    with pytest.raises(ax.InputError, match=words):
        ax.export(module, examples)


def test_without_pytorch_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[export\]"'):
        ax.export(None, [])


def test_the_file_goes_straight_into_the_other_tools():
    module = nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(4, 4, 3), nn.Tanh())
    model = ax.export(module, [(noise(1, 4, 20),), (noise(1, 4, 33),)]).model
    feeds = {"input": noise(1, 4, 50).numpy()}
    assert ax.make_streaming(model, 4, 2).check.matches
    assert ax.repair(model, "tract", feeds).verified
    assert ax.shrink(model, "float16", feeds).check.matches
