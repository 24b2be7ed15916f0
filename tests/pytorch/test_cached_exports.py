"""Exports and their plans in the disk cache: a later engine makes neither, and none is stale."""

import copy
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from unittest.mock import Mock

import pytest
import torch
import transformers
from torch import nn, randn
from transformers import masking_utils
from transformers.models.bert import modeling_bert as bert
from transformers.models.llama import modeling_llama as llama

import jitnn
from jitnn.compiler.stages import StageBuilder
from jitnn.frontends.torch import stored
from jitnn.frontends.torch.exported import ExportedModel
from jitnn.frontends.torch.frozen import FrozenModule
from jitnn.interop.pretrained import family_of_module
from jitnn.ir.errors import ModelError
from jitnn.support.cache import DiskCache
from tests.pytorch.harness import Function, assert_same

SMALL = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"intermediate_size": 48, "vocab_size": 50, "max_position_embeddings": 32}


def encoder(kind=transformers.BertModel, **settings):
    torch.manual_seed(0)
    return kind(transformers.BertConfig(**SMALL | settings)).eval()


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(40, 40), nn.BatchNorm1d(40), nn.GELU()).eval()


def tokens(*shape):
    return {"input_ids": torch.randint(50, shape), "attention_mask": torch.ones(shape).long()}


def check(module, cache, *example):
    with jitnn.compile(module, *example, device="cpu", cache=cache) as engine:
        assert_same(engine(*example), module(*example))


@contextmanager
def building_nothing(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(StageBuilder, "stage")
        yield


def test_a_module_is_exported_once_for_all_sizes_and_engines(tmp_path, monkeypatch, exports):
    first, other = tokens(2, 7), tokens(1, 1)
    with jitnn.compile(encoder(), first, device="cpu", cache=tmp_path) as engine:
        expected, declared = engine(first), engine.outputs
    module = encoder()

    with building_nothing(monkeypatch):
        engine = jitnn.compile(module, first, device="cpu", cache=tmp_path)
        assert all(map(torch.equal, engine(first), expected)) and engine.outputs == declared
    expected = module(**other)
    for weight in module.parameters():
        weight.zero_()
    for file in tmp_path.iterdir():
        file.unlink()

    assert_same(engine(other), expected)
    assert len(exports) == 1


def test_a_later_process_imports_no_exporter(tmp_path):
    script = f"""
import sys, torch, jitnn
from torch import nn
torch.manual_seed(0)
module = nn.Sequential(nn.Linear(40, 40), nn.BatchNorm1d(40), nn.GELU()).eval()
x = torch.randn(3, 40)
y = jitnn.compile(module, x, device="cpu", cache={str(tmp_path)!r})(x)
heavy = "torch._dynamo", "sympy", "jitnn.codegen"
print(torch.allclose(y, module(x), atol=1e-5), *(name in sys.modules for name in heavy))
"""
    check(layers(), tmp_path, randn(3, 40))

    printed = subprocess.check_output([sys.executable, "-c", script])

    assert printed.split() == [b"True", b"False", b"False", b"False"]


@pytest.mark.parametrize("name", ["0.weight", "0.bias", "1.running_var"])
def test_other_weights_share_the_export_but_no_plan(tmp_path, exports, name):
    module, x = layers(), randn(3, 40)
    check(module, tmp_path, x)

    module.state_dict()[name].view(-1)[-1] += 1

    check(module, tmp_path, x)
    check(layers(), tmp_path, x)
    assert len(exports) == 1


class Subclass(transformers.BertModel):
    pass


def attention_of(module):
    return module.encoder.layer[0].attention.self


def negated(function):
    return lambda *args, **named: -function(*args, **named)


def edit_code(module, patch):
    """As libraries do that patch a function's source, and run it among the same globals."""
    found = {}
    exec("def forward(self, x): return self.dense(x)", vars(bert), found)
    patch.setattr(bert.BertIntermediate, "forward", found["forward"])


def hook_all(module, patch):
    patch.setitem(nn.modules.module._global_forward_hooks, 0, lambda *_: None)


def tie(module, _):
    attention_of(module).key.weight = attention_of(module).query.weight


ATTENTIONS = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS._global_mapping
OTHER_EXPORTS = {
    "configuration": lambda m, _: setattr(m.config, "output_hidden_states", True),
    "attention": lambda m, _: m.set_attn_implementation("eager"),
    "attribute": lambda m, _: setattr(attention_of(m), "scaling", 3.0),
    "layer's setting": lambda m, _: setattr(m.embeddings.LayerNorm, "eps", 0.1),
    "submodule": lambda m, _: setattr(m.pooler, "activation", nn.Sigmoid().eval()),
    "removed layer": lambda m, _: m.encoder.layer.pop(0),
    "type": lambda m, _: m.double(),
    "tied weights": tie,
    "parametrisation": lambda m, _: nn.utils.parametrizations.weight_norm(m.pooler.dense).eval(),
    "library's method": lambda _, p: p.setattr(nn.Tanh, "forward", nn.Sigmoid.forward),
    "library's function": lambda _, p: p.setattr(nn.functional, "linear", torch.addmm),
    "torch's function": lambda _, p: p.setattr(torch, "tanh", torch.sin),
    "tensor's method": lambda _, p: p.setattr(torch.Tensor, "contiguous", torch.Tensor.neg),
    "registry": lambda _, p: p.setitem(ATTENTIONS, "sdpa", bert.eager_attention_forward),
    "class attribute": lambda _, p: p.setattr(bert.BertConfig, "is_causal", True, raising=False),
    "edited code": edit_code,
    "version": lambda _, p: p.setattr(torch, "__version__", type(torch.__version__)("9.0")),
    "environment": lambda _, p: p.setenv("TRANSFORMERS_DISABLE_TORCH_CHECK", "1"),
    "torch's switch": lambda _, p: p.setattr(torch.backends.mha, "_is_fastpath_enabled", False),
}
USERS_CODE = {
    "training": lambda m, _: m.pooler.train(),
    "subclass": lambda m, _: setattr(m, "__class__", Subclass),
    "wrapper": lambda m, _: setattr(m.pooler, "dense", Function(m.pooler.dense).eval()),
    "own forward": lambda m, _: setattr(m.pooler, "forward", negated(m.pooler.forward)),
    "hook": lambda m, _: m.pooler.register_forward_hook(lambda _, __, y: -y),
    "global hook": hook_all,
    "method": lambda _, p: p.setattr(nn.Linear, "forward", negated(nn.Linear.forward)),
    "decorated": lambda _, p: p.setattr(nn.Tanh, "forward", torch.no_grad()(lambda _, x: x)),
    "mock": lambda _, p: p.setattr(bert, "apply_chunking_to_forward", Mock()),
    "helper": lambda _, p: p.setattr(masking_utils, "prepare_padding_mask", lambda *_: None),
    "partial": lambda _, p: p.setattr(nn.functional, "layer_norm", partial(negated, 1)),
    "registered": lambda _, p: p.setitem(ATTENTIONS, "sdpa", negated(ATTENTIONS["sdpa"])),
    "operator": lambda _, p: p.setattr(torch.Tensor, "__add__", lambda a, b: a - b),
}


@pytest.mark.parametrize("change", OTHER_EXPORTS | USERS_CODE)
def test_no_change_that_an_export_could_read_finds_it(tmp_path, monkeypatch, change):
    def frozen(module):
        return FrozenModule(module, DiskCache(tmp_path))

    frozen(encoder()).remember("export", "the first")
    module = encoder()
    assert frozen(module).recall("export") == "the first"

    (OTHER_EXPORTS | USERS_CODE)[change](module, monkeypatch)

    assert frozen(module).recall("export") is None
    assert frozen(module).is_cacheable == (change in OTHER_EXPORTS)


def test_a_module_with_torchs_own_hooks_is_found_again(tmp_path, exports):
    """Torch numbers the hooks of the whole process, so no two of these have the same number."""
    for _ in range(2):
        torch.manual_seed(0)
        check(
            nn.utils.parametrizations.weight_norm(nn.Linear(40, 40)).eval(), tmp_path, randn(3, 40)
        )

    assert len(exports) == 1


def test_the_callers_settings_and_arguments_are_in_the_key(tmp_path):
    module, x = nn.MultiheadAttention(4, 2).eval(), randn(3, 1, 4)
    for averages in (True, False):
        check(module, tmp_path, x, x + 1, x + 2, None, True, None, averages)
    module, x = nn.Linear(4, 4).eval(), randn(3, 4)
    check(module, tmp_path, x)

    with torch.autocast("cpu", torch.bfloat16):
        check(module, tmp_path, x)


def test_a_patch_after_compiling_reaches_neither_the_engine_nor_the_cache(tmp_path, monkeypatch):
    module, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).eval(), randn(2, 3, 4)
    check(module, tmp_path, x[0])
    engine, expected = jitnn.compile(module, x[0], device="cpu", cache=tmp_path), module(x[0, :2])

    with monkeypatch.context() as patch:
        patch.setattr(nn.Tanh, "forward", nn.Sigmoid.forward)
        assert_same(engine(x[0, :2]), expected)
        with pytest.raises(ModelError, match="no longer computes what it did"):
            engine(x)
        patch.setattr(nn.Tanh, "forward", lambda _, y: y.tanh() if y.ndim == 2 else y)
        engine(x)
    engine.close()

    with jitnn.compile(module, x[0], device="cpu", cache=tmp_path) as later:
        assert_same(later(x), module(x))


def test_damage_to_any_entry_costs_only_time(tmp_path):
    module, x = nn.Linear(40, 40).eval(), randn(3, 40)
    check(module, tmp_path, x)
    for file, contents in {file: file.read_bytes() for file in tmp_path.iterdir()}.items():
        file.write_bytes(contents[:-1] + bytes([contents[-1] ^ 1]))
        check(module, tmp_path, x)
        file.write_bytes(contents)


def test_a_module_that_changes_its_input_warns_every_time(tmp_path):
    for _ in range(2):
        with pytest.warns(UserWarning, match="writes into its input"):
            jitnn.compile(nn.ReLU(True).eval(), randn(3), device="cpu", cache=tmp_path).close()


def test_a_write_through_a_reshape_is_right_whether_or_not_that_copies():
    def function(x):
        y = x.clone()
        y.transpose(0, 1).reshape(-1).add_(1)
        return y

    engine = jitnn.compile(Function(function), randn(3, 4), device="cpu")

    for x in (randn(3, 4), randn(1, 4)):
        assert_same(engine(x), function(x))


def test_every_kind_of_step_is_stored(monkeypatch):
    def function(x, ids):
        torch._assert_async((ids >= 0).all())
        waves = torch.fft.rfft(x).abs().sum() + x[x > 0].sum() + torch.tensor([1.0, 2.0]).sum()
        y = torch.cond(waves > 0, torch.sin, torch.cos, (x[: x.shape[0] // 2],))
        resized = nn.functional.interpolate(x[None, None], scale_factor=1.5, mode="bilinear")
        return y // ids[0], nn.functional.softshrink(resized), x.max(1).values

    def stored_model(*args):
        return stored.load(stored.dump(ExportedModel(*args), []), [])

    monkeypatch.setattr("jitnn.frontends.torch.flattened.ExportedModel", stored_model)
    x, ids = randn(6, 4), torch.tensor([2, 1])

    assert_same(jitnn.compile(Function(function), x, ids, device="cpu")(x, ids), function(x, ids))


@pytest.mark.parametrize("kind", ["GPTNeoX", "Llama"], ids=["exported", "family"])
def test_a_later_decoder_builds_nothing(tmp_path, monkeypatch, exports, kind):
    config = getattr(transformers, f"{kind}Config")(**SMALL, eos_token_id=None, bos_token_id=None)
    module, ids = transformers.AutoModelForCausalLM.from_config(config).eval(), torch.tensor([[3]])
    expected = module.generate(ids, max_new_tokens=3, do_sample=False)[:, 1:].tolist()

    def generated():
        decoder = jitnn.Decoder(copy.deepcopy(module), 8, device="cpu", cache=tmp_path)
        with decoder.engine:
            return decoder.generate(ids, 3).tolist()

    assert generated() == expected
    with building_nothing(monkeypatch):
        assert generated() == expected
    assert len(exports) == (kind == "GPTNeoX")


def test_accelerate_and_checkpoints_of_other_architectures_use_the_cache(tmp_path, monkeypatch):
    batch, cache = tokens(2, 8), tmp_path / "cache"
    other = transformers.MPNetModel(transformers.MPNetConfig(**SMALL)).eval()
    other.save_pretrained(tmp_path / "model")

    def run_all():
        with jitnn.compile(tmp_path / "model", device="cpu", cache=cache) as engine:
            assert_same(list(engine.run(batch).values()), other(**batch))
        module = jitnn.accelerate(encoder(), device="cpu", cache=cache)
        assert_same(module(**batch), encoder()(**batch))
        (route,) = module.forward.accelerator.compiled()._made.values()
        route.engine.close()

    run_all()
    with building_nothing(monkeypatch):
        run_all()


ALTERATIONS = {
    "attribute": lambda m, _: setattr(m.model.layers[0].self_attn, "scaling", 9.0),
    "frequencies": lambda m, _: m.model.rotary_emb.inv_freq.mul_(0.25),
    "method": lambda _, p: p.setattr(llama.LlamaMLP, "forward", negated(llama.LlamaMLP.forward)),
    "function": lambda _, p: p.setattr(llama, "rotate_half", negated(llama.rotate_half)),
}


@pytest.mark.parametrize("change", ALTERATIONS)
def test_no_familys_definition_stands_for_an_altered_module(monkeypatch, change):
    module = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL)).eval()
    assert family_of_module(module) is not None

    with torch.no_grad():
        ALTERATIONS[change](module, monkeypatch)

    assert family_of_module(module) is None


def test_each_option_has_plans_of_its_own(tmp_path):
    module, x = nn.Sequential(nn.Linear(256, 256), nn.Tanh()).eval(), randn(3, 256)

    def outcome(**options):
        with jitnn.compile(module, x, device="cpu", **options) as engine:
            return engine(x).tolist(), [k.source for k in engine.plan({"input": x}).kernels]

    choices = {"without": ["epilogues"]}, {"split_at": ["0"]}, {"weights": "int8"}
    for options in ({}, *choices, {"precision": "bfloat16"}):
        assert outcome(cache=tmp_path, **options) == outcome(cache=False, **options)
