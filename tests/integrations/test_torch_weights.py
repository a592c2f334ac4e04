# ruff: noqa: E402
import copy
import itertools
import re
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from processes import finish, running
from torch import nn

import shmbuf
from shmbuf import Field, SchemaError
from shmbuf.integrations.torch import publish_module, read_into_module, weights_spec


def network(dtype=torch.float32, width=4):
    module = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, width))
    module(torch.randn(5, 3))
    module[2].weight.data = module[2].weight.data.T
    module.scale = nn.Parameter(torch.randn(()))
    module.register_buffer("mask", torch.tensor([0, -torch.inf]))
    module.register_buffer("empty", torch.zeros(0, 3))
    module.register_buffer("flags", torch.rand(9) > 0.5)
    return module.to(dtype)


def arena_for(module, **options):
    return shmbuf.allocate(None, {"policy": weights_spec(module)}, **options)


def assert_same(left, right):
    torch.testing.assert_close(left.state_dict(), right.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_a_module_arrives_bit_for_bit(dtype):
    learner, actor = network(getattr(torch, dtype)), network(getattr(torch, dtype))
    with arena_for(learner) as arena:
        fields = arena.weights().spec.fields
        assert fields["0.weight"] == Field((4, 3), dtype)
        assert fields["1.num_batches_tracked"] == Field((), "int64")
        assert publish_module(arena.weights(), learner) == 1
        assert read_into_module(arena.weights(), actor) == 1
    assert_same(learner, actor)


def test_a_float32_module_can_be_sent_as_bfloat16():
    learner, actor = network(), network()
    with arena_for(network(torch.bfloat16)) as arena:
        publish_module(arena.weights(), learner)
        read_into_module(arena.weights(), actor)
    assert_same(learner.bfloat16().float(), actor)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_modules_on_a_gpu():
    learner, actor = network(torch.bfloat16).cuda(), network(torch.bfloat16).cuda()
    with arena_for(learner) as arena:
        publish_module(arena.weights(), learner)
        read_into_module(arena.weights(), actor)
    assert_same(learner, actor)


def test_an_actor_in_another_process_sees_only_whole_versions():
    def act(weights):
        module, version = nn.Linear(64, 64), 0
        while version < 200:
            version = read_into_module(weights, module, newer_than=version, timeout=60)
            assert all((parameter == version).all() for parameter in module.parameters())

    learner = nn.Linear(64, 64)
    with arena_for(learner) as arena, running(act, arena.weights()) as actor:
        for version in range(1, 201):
            for parameter in learner.parameters():
                nn.init.constant_(parameter, version)
            publish_module(arena.weights(), learner)
        finish(actor)


def test_the_guard_refuses_a_diverged_parameter_but_not_a_mask():
    module = network(torch.bfloat16)
    with arena_for(module, guard=shmbuf.Guard()) as arena:
        publish_module(arena.weights(), module)
        module[0].bias.data[2] = torch.nan
        with pytest.raises(shmbuf.BadValue, match=r"'0\.bias' has nan"):
            publish_module(arena.weights(), module)


def test_a_module_is_untouched_by_a_read_that_fails():
    with arena_for(network()) as arena:
        publish_module(arena.weights(), network())
        wider, same = network(width=5), network()
        scales = wider.scale.item(), same.scale.item()
        with pytest.raises(SchemaError, match=r"'0\.bias'.*weights_spec"):
            read_into_module(arena.weights(), wider)
        with pytest.raises(shmbuf.Timeout):
            read_into_module(arena.weights(), same, newer_than=1, timeout=0)
    assert scales == (wider.scale.item(), same.scale.item())


class WithExtraState(nn.Linear):
    def get_extra_state(self):
        return {"steps": 1}


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.ReLU(), "no parameters"),
        (nn.Linear(1, 1).state_dict(), "Module itself"),
        (nn.LazyLinear(1), "call the module once"),
        (nn.Linear(1, 1, dtype=torch.complex64), "'weight'.*complex64"),
        (WithExtraState(1, 1), "'_extra_state' is not a dense tensor"),
    ],
)
def test_a_state_that_fields_cannot_hold_is_refused(module, message):
    with pytest.raises(SchemaError, match=message):
        weights_spec(module)


FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def heap_growth(act):
    """The most by which this process's resident memory grows, in MiB."""

    def resident(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10

    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    act()
    return resident("VmHWM") - before


@pytest.mark.parametrize(("own", "stored"), [(2, 2), (1, 1), (2, 1), (1, 2), (2, 0), (0, 2)])
def test_a_module_on_the_cpu_is_published_and_read_without_a_copy(own, stored):
    module = nn.Embedding(20, 1 << 20, _weight=torch.ones(20, 1 << 20, dtype=FLOATS[own]))
    with arena_for(nn.Embedding(20, 1 << 20, dtype=FLOATS[stored], device="meta")) as arena:
        weights = arena.weights()
        for _ in range(3):  # the arena's pages count too, the first time that they are touched
            publish_module(weights, module)
        assert heap_growth(lambda: publish_module(weights, module)) < 8
        module.weight.data.zero_()
        assert heap_growth(lambda: read_into_module(weights, module)) < 8
    assert module.weight.data.min() == 1


@pytest.mark.parametrize("own", FLOATS)
@pytest.mark.parametrize("stored", FLOATS)
def test_floats_are_cast_on_reading_as_torch_casts_them(own, stored):
    learner, actor = network(stored, width=40), network(own, width=40)
    with arena_for(learner) as arena:
        publish_module(arena.weights(), learner)
        read_into_module(arena.weights(), actor)
    assert_same(learner.to(own), actor)


def test_a_value_that_is_too_large_for_the_module_leaves_it_untouched():
    learner, actor = network(), network(torch.float16)
    learner[2].bias.data[1], before = 70_000, copy.deepcopy(actor)
    with arena_for(learner) as arena:
        publish_module(arena.weights(), learner)
        with pytest.raises(SchemaError, match=r"'2\.bias'.*too large for float16"):
            read_into_module(arena.weights(), actor)
    assert_same(before, actor)


class Doubled(nn.Linear):
    """Its state is a copy, and not its own tensors."""

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        destination[prefix + "doubled"] = 2 * self.weight.detach()

    def _load_from_state_dict(self, state, prefix, *rest):
        self.weight.data = state[prefix + "doubled"] / 2


def test_hooks_and_overrides_still_load_a_module_and_autograd_sees_the_change():
    learner, actor = (nn.Sequential(nn.Linear(2, 2), Doubled(2, 2, bias=False)) for _ in "12")
    loads, stale = [], actor(torch.ones(2, requires_grad=True)).sum()
    actor.register_load_state_dict_post_hook(lambda *_: loads.append(1))
    with arena_for(learner) as arena:
        publish_module(arena.weights(), learner)
        read_into_module(arena.weights(), actor)
    assert loads == [1] and torch.equal(learner(torch.ones(2)), actor(torch.ones(2)))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        stale.backward()


def test_a_module_that_cannot_be_filled_in_place_is_loaded_all_the_same():
    learner, actor = network(), network()
    actor.flags = actor.flags.int()
    with torch.inference_mode():
        actor.mask = torch.zeros(2)
    with arena_for(learner) as arena:
        publish_module(arena.weights(), learner)
        read_into_module(arena.weights(), actor)
    actor.flags = actor.flags.bool()
    assert_same(learner, actor)


def send(learner, actor):
    with arena_for(learner) as arena:
        publish_module(arena.weights(), learner)
        read_into_module(arena.weights(), actor)
        return list(arena.weights().spec.fields)


@pytest.fixture
def process_group(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "group"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_learner_and_actor_may_each_be_wrapped_in_their_own_way(process_group):
    def compiled(module):
        return torch.compile(module, backend="eager")

    def parts():
        """The first has a child that is called as DistributedDataParallel's is."""
        return nn.ModuleDict({"module": nn.Linear(2, 2)}), nn.BatchNorm1d(2)

    wraps = [
        nn.Sequential,
        lambda first, second: nn.Sequential(compiled(first), second),
        lambda first, second: nn.Sequential(first, nn.DataParallel(compiled(second))),
        lambda *both: compiled(nn.parallel.DistributedDataParallel(nn.Sequential(*both))),
    ]
    for wrap_learner, wrap_actor in itertools.product(wraps, wraps):
        sent, received = parts(), parts()
        sent[1](torch.randn(5, 2))
        names = send(wrap_learner(*sent), wrap_actor(*received))
        assert names == list(nn.Sequential(*sent).state_dict())
        assert_same(nn.Sequential(*sent), nn.Sequential(*received))


def test_an_actor_that_lives_in_inference_mode_gets_weights_inside_it_and_outside():
    with torch.inference_mode():
        actor = network()
        send(learner := network(), actor)
    assert_same(learner, actor)
    send(learner := network(), actor)
    assert_same(learner, actor)


def test_an_actor_under_autocast_acts_with_the_new_weights():
    learner, actor, obs = nn.Linear(2, 2), nn.Linear(2, 2), torch.ones(2)
    with torch.autocast("cpu"):
        actor(obs)
        send(learner, actor)
        assert torch.equal(actor(obs), learner(obs))


@pytest.mark.parametrize("name", ["weight_norm", "spectral_norm", "orthogonal"])
def test_a_parametrized_module_arrives_in_one_like_it(name):
    parametrize = getattr(nn.utils.parametrizations, name)
    learner, actor = (parametrize(nn.Linear(3, 3)).eval() for _ in range(2))
    send(learner, actor)
    assert torch.equal(learner.weight, actor.weight)
    with pytest.raises(SchemaError, match="same parametrizations"):
        send(learner, nn.Linear(3, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])  # the second is not read in place
def test_tied_weights_stay_tied_and_are_never_merged(dtype):
    def pair(tied, dtype=torch.float32):
        module = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        module.register_buffer("count", torch.ones((), dtype=dtype))
        if tied:
            module[1].weight = module[0].weight
        return module

    for actor in (pair(True, dtype), pair(False, dtype)):
        was_tied = actor[0].weight is actor[1].weight
        send(learner := pair(True), actor)
        assert torch.equal(actor[1].weight, learner[0].weight)
        assert (actor[0].weight is actor[1].weight) == was_tied
    with pytest.raises(SchemaError, match=r"ties '1\.weight' to '0\.weight'"):
        send(pair(False), pair(True, dtype))
