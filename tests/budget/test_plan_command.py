import dataclasses
import json
import re
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

import shmbuf
from shmbuf import BatchSpec, Episodes, Field, Pacing, Priority, ReplaySpec, RingSpec, WeightsSpec
from shmbuf.cli import _shmbuf
from shmbuf.cli.spec_file import read_spec_file

GOLDEN = Path(__file__).parent / "golden"
FORMS = ["toml", "yaml", "json"]
G1 = "--num-envs 2048 --obs-dim 98 --action-dim 29 --critic-dim 101"
OFFPOLICY = f"offpolicy {G1} --batch-size 8192 --updates-per-step 8"
ROOMY = "--memory-limit 64Gi --shm-size 8g"

OBSERVATION = {"pixels": Field((16, 16), "uint8"), "joints": Field(12)}
GOLDEN_SPECS = {
    "replay": ReplaySpec(
        {
            "obs": OBSERVATION,
            "after": OBSERVATION,
            "action": Field(4, bound=100),
            "logits": Field(4, "float16", check=False),
            "gain": Field(),
            "done": Field(dtype="bool"),
        },
        10**6,
        writers=4,
        envs_per_writer=250,
        min_size=10_000,
        priority=Priority(alpha=0.7, beta=0.5, epsilon=1e-5),
        pacing=Pacing(samples_per_insert=8, tolerance=5000.5),
        episodes=Episodes(
            reward="gain",
            terminated="done",
            truncated=None,
            next_of={"after": "obs"},
            store_once=True,
            stack={"obs/pixels": 4},
            pad="zero",
            mean_length=200,
        ),
    ),
    "returns": BatchSpec("replay", 256, 4, n_step=3, gamma=0.95, beta=0.6),
    "sequences": BatchSpec("replay", 32, length=80, burn_in=40),
    "rollouts": RingSpec(
        {"obs": Field((64, 24, 98))}, 6, envs=64, steps=24, when_full="drop_oldest", writers=2
    ),
    "policy": WeightsSpec({"w": Field((256, 98)), "b": Field(256)}),
}


def run(arguments, **options):
    return CliRunner().invoke(_shmbuf, f"plan {arguments}", catch_exceptions=False, **options)


def report(arguments, **options):
    return json.loads(run(f"{arguments} --json", **options).stdout)


@pytest.fixture
def saved(tmp_path):
    def save(form, content):
        path = tmp_path / f"run.{form}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return save


@pytest.mark.parametrize("form", FORMS)
def test_the_golden_files_read_as_their_specs(form):
    specs, options = read_spec_file(str(GOLDEN / f"specs_v1.{form}"))
    assert specs == GOLDEN_SPECS
    assert options == {"processes": 6, "reserve": 2 << 30, "guard": True}


# The options that came after the golden files, which stay as the release read them.
NEWER_OPTIONS = {"min_capacity": 100, "max_bytes": "1GiB", "pooled": True}


@pytest.mark.parametrize(("option", "value"), NEWER_OPTIONS.items())
def test_a_file_takes_a_newer_option_of_a_replay(saved, option, value):
    replay = {"fields": {"obs": 3}, "capacity": 1000, option: value}
    specs = read_spec_file(saved("json", json.dumps({"buffers": {"replay": replay}}))).specs
    assert specs == {"replay": ReplaySpec({"obs": Field(3)}, 1000, **{option: value})}


NEWER_FIELD = {"shape": [84, 84], "dtype": "uint8", "compress": True}


def test_a_file_takes_a_newer_option_of_a_field(saved):
    replay = {"fields": {"obs": NEWER_FIELD}, "capacity": 1000}
    specs = read_spec_file(saved("json", json.dumps({"buffers": {"replay": replay}}))).specs
    assert specs == {"replay": ReplaySpec({"obs": Field(**NEWER_FIELD)}, 1000)}


LEARNERS = {
    "online": {
        "kind": "replay",
        "fields": {"obs": 3, "latent": {"shape": 4, "mutable": True}, "reward": []},
        "capacity": 100,
        "episodes": {"terminated": None, "truncated": None}
        | {"last_step": ["latent"], "check_continuity": "no"},
        "priority": {"samplers": "2"},
    },
    "batches": {
        **{"replay": {"online": "1.0"}, "batch_size": 8, "length": 4},
        **{"stride": 2, "full": "yes", "fields": ["obs"], "threads": 2},
    },
    "chunks": {"kind": "batches", "replay": "online", "batch_size": 8, "n_step": 4, "along": "obs"},
    "ring": {"fields": {"obs": [2, 3]}, "envs": 2, "on_bad": "Mask"},
}


def test_a_file_takes_the_learners_options(saved):
    fields = {"obs": Field(3), "latent": Field(4, mutable=True), "reward": Field()}
    episodes = Episodes(
        terminated=None, truncated=None, last_step=["latent"], check_continuity=False
    )
    way = {"length": 4, "stride": 2, "full": True, "fields": ["obs"], "threads": 2}
    assert read_spec_file(saved("json", json.dumps({"buffers": LEARNERS}))).specs == {
        "online": ReplaySpec(fields, 100, episodes=episodes, priority=Priority(samplers=2)),
        "batches": BatchSpec({"online": 1}, 8, **way),
        "chunks": BatchSpec("online", 8, n_step=4, along=["obs"]),
        "ring": RingSpec({"obs": Field((2, 3))}, envs=2, on_bad="mask"),
    }


def test_each_sampler_counts_as_a_process_with_a_tree():
    specs = shmbuf.offpolicy(2048, 99, 98, 29, 101, 8192, 8, priority=Priority(samplers=4))
    planned = report(f"{OFFPOLICY} --replay-buffer-n 99 --samplers 4 {ROOMY}")
    assert planned["segment_bytes"] == shmbuf.plan(specs).segment_bytes
    assert shmbuf.plan(specs).memory_bytes == shmbuf.plan(specs, processes=5).memory_bytes


def test_the_pooled_flag_plans_a_pool():
    pooled = shmbuf.offpolicy(2048, 999, 98, 29, 101, 8192, 8, writers=8, pooled=True)
    job = f"{OFFPOLICY} --replay-buffer-n 999 --writers 8 {ROOMY}"
    assert report(f"{job} --pooled")["segment_bytes"] == shmbuf.plan(pooled).segment_bytes
    assert report(job)["segment_bytes"] == shmbuf.plan(pooled).segment_bytes
    assert report(f"{job} --no-pooled")["segment_bytes"] != shmbuf.plan(pooled).segment_bytes


def test_the_elastic_flags_plan_the_minimum_and_the_growth():
    job = f"{OFFPOLICY} --replay-buffer-n 1e6 {ROOMY} --min-capacity 100k"
    bounded, free = report(f"{job} --max-bytes 1GiB"), report(job)
    assert 172e6 < bounded["buffers"]["replay"]["segment_bytes"] < 200e6
    assert bounded["growth"]["expected_bytes"] < 1 << 30 < free["growth"]["expected_bytes"]
    largest = report(f"{job} --largest capacity --backing shm")["largest"]
    assert largest["vary"] == "min_capacity" and 2e6 < largest["value"] < 5e6


def test_the_golden_files_use_every_option():
    text = (GOLDEN / "specs_v1.json").read_text() + json.dumps(
        [NEWER_OPTIONS, NEWER_FIELD, LEARNERS]
    )
    types = (ReplaySpec, BatchSpec, RingSpec, WeightsSpec, Field, Episodes, Priority, Pacing)
    options = {option.name for kind in types for option in dataclasses.fields(kind)}
    assert options <= set(re.findall(r'"(\w+)":', text))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("named", [True, False])
def test_files_saved_on_windows_or_without_a_suffix(saved, form, encoding, named):
    text = (GOLDEN / f"specs_v1.{form}").read_text().replace("\n", "\r\n")
    path = saved(form if named else "txt", text.encode(encoding))
    assert read_spec_file(path).specs == GOLDEN_SPECS


@pytest.mark.parametrize(
    "count", ["1e6", "1_000_000", "1,000,000", "1M", "1000k", "'1000000'", "1.0E+6", "01000000"]
)
def test_counts_as_people_type_them(saved, count):
    path = saved(
        "yaml", f"buffers:\n replay:\n  capacity: {count}\n  fields: {{on: 84x84, no: '(3,)'}}"
    )
    fields = {"on": Field((84, 84)), "no": Field(3)}
    assert read_spec_file(path).specs == {"replay": ReplaySpec(fields, 10**6)}


@pytest.mark.parametrize("form", FORMS)
def test_no_break_spaces_from_a_web_page_are_spaces(saved, form):
    text = (GOLDEN / f"specs_v1.{form}").read_text().replace(" ", "\xa0")
    assert read_spec_file(saved(form, text)).specs == GOLDEN_SPECS


def test_json_may_have_comments_and_trailing_commas(saved):
    text = '// policy\n{"buffers": {"weights": {"fields": {"a//b,]": [2, 3,], /* bias */},},},}'
    assert read_spec_file(saved("json", text)).specs["weights"].fields == {"a//b,]": Field((2, 3))}


def test_stock_layouts_and_own_buffers_share_a_file(saved):
    text = """
        appo: {<<: &task {num_envs: 8, obs_dim: 5, action_dim: 2, critic_dim: 0}, steps_per_env: 4}
        offpolicy: {<<: *task, num_envs: 2, replay_buffer_n: 9, batch_size: 3, updates_per_step: 1,
                    priority: yes}
        buffers: {weights: {fields: {w: 7}}}
    """
    assert read_spec_file(saved("yml", text)).specs == {
        **shmbuf.offpolicy(2, 9, 5, 2, 0, 3, 1, priority=Priority()),
        **shmbuf.appo(8, 4, 5, 2, 0),
        "weights": WeightsSpec({"w": Field(7)}),
    }


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 12)
)
BAD_FILES = [
    (
        "yaml",
        "buffers: {replay: {capacty: 9}}",
        "buffers: replay: unknown key 'capacty'. Did you mean 'capacity'?",
    ),
    ("yaml", "bufers: {}", "Did you mean 'buffers'?"),
    (
        "yaml",
        "buffers: {weights: {fields: {w: {dtyp: int8}}}}",
        "w: unknown key 'dtyp'. Did you mean 'dtype'?",
    ),
    ("yaml", "buffers: {weights: {fields: {w: {pixels: 3}}}}", "A group goes under 'fields'"),
    ("yaml", "buffers: {weights: {fields: {w: '64,128'}}}", "ambiguous"),
    ("yaml", "buffers: {weights: {fields: {w: 1.000}}}", "ambiguous"),
    ("yaml", "buffers: {weights: {fields: {w: }}}", "no shape"),
    ("yaml", "buffers: {a: {fields: {w: 1}}}", "'kind' is missing"),
    ("yaml", "buffers: {ring: {slots: 2}}", "needs 'fields'"),
    ("yaml", "appo: {num_envs: 2}", "needs 'steps_per_env'"),
    ("yaml", "version: 2\nnovelty: 1", "upgrade shmbuf"),
    ("yaml", "version: 1", "no buffer"),
    ("yaml", "guard: 1\nguard: 0", "given twice"),
    ("json", '{"guard": 1, "guard": 0}', "given twice"),
    ("yaml", "buffers: !!python/object/apply:os.getpid []", "data only"),
    ("yaml", "a: 1\n---\nb: 2", "several"),
    ("yaml", "buffers:\n\treplay: {}", "line 2 is indented with a tab"),
    ("yaml", "buffers: {weights: {fields: {w: 64 128}}}", "ambiguous"),
    ("toml", "buffers = 0x" + "f" * 9000, "300 digits"),
    ("yaml", "- 1", "expected keys"),
    ("yaml", "a: &a [*a]", "deep"),
    ("yaml", ALIAS_BOMB, "100,000 values"),
    ("yaml", "- " * 100_000, "deep"),
    ("json", "[" * 100_000, "deep"),
    ("json", "[" * 30 + "]" * 30, "deep"),
    ("toml", "a = " + "[" * 100_000, "deep"),
    ("toml", "a." * 100_000 + "a = 1", "deep"),
    ("toml", f"[{'a.' * 900}a]\n" + "".join(f"k{n}=1\n" for n in range(99_000)), "deep"),
    ("yaml", f"a: [&s {'9' * 500_000}, {'*s,' * 20_000}]", "expand"),
    ("yaml", f"a: [&s {{? {'k' * 500_000} : 1}}, {'*s,' * 20_000}]", "expand"),
    ("yaml", f"%TAG !e! {'t' * 500_000}\n---\n[{'!e!a 1,' * 20_000}]", "expand"),
    ("yaml", "---\n".join([ALIAS_BOMB[: ALIAS_BOMB.index("a5:")]] * 3000), "several"),
    ("toml", "".join(f"k{n}{'.a' * 22}=1\n" for n in range(19_000)), "100,000 values"),
    ("json", '{"version": 1,\n// é\n"guard" true}', "in line 3"),
    ("json", '{"a": ' * 100_000, "deep"),
    ("json", "/* " * 300_000, "not valid JSON"),
    ("yaml", f"buffers: {{weights: {{fields: {{w: {'1x' * 500_000}1}}}}}}", "16 dimensions"),
    ("toml", "#" * (2 << 20), "larger than 1 MiB"),
    ("toml", "version = 1\nguard = \n", "line 2"),
    ("toml", "```toml\nversion = 1\n```", "in line 1: '```toml'"),
    ("json", '{"version": 1e' + "9" * 30 + "}", "not valid JSON"),
    ("toml", "version = 1e" + "9" * 30, "not valid TOML"),
    ("toml", "\n", "empty"),
    ("toml", b"\x93NUMPY\x01\0\0\0", "not text"),
]


@pytest.mark.parametrize(("form", "content", "words"), BAD_FILES, ids=[bad[2] for bad in BAD_FILES])
def test_a_bad_file_is_a_wrong_call_that_names_the_cause(saved, form, content, words):
    result = run(saved(form, content))
    assert result.exit_code == 2
    assert f"run.{form}: " in result.output
    assert words in result.output


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("encoding", "comment"),
    [
        ("cp1252", "Größe \u2013 5 €"),
        ("cp1251", "ЃЌ размер"),
        ("shift_jis", "容量、。"),
        ("utf-16-be", "é"),
        ("utf-32", "é"),
    ],
)
def test_comments_in_any_encoding(saved, form, encoding, comment):
    text = f"{'//' if form == 'json' else '#'} {comment}\n"
    text += (GOLDEN / f"specs_v1.{form}").read_text()
    assert read_spec_file(saved(form, text.encode(encoding))).specs == GOLDEN_SPECS


@pytest.mark.parametrize(
    ("encoding", "mark"),
    [("cp1252", ""), ("utf-8", ""), ("utf-16-be", "\ufeff"), ("utf-32-le", "")],
)
def test_a_name_keeps_its_letters_in_each_encoding(saved, encoding, mark):
    path = saved("yaml", f"{mark}buffers: {{weights: {{fields: {{größe: 3}}}}}}".encode(encoding))
    assert list(read_spec_file(path).specs["weights"].fields) == ["größe"]


@pytest.mark.parametrize("name", ["Δt", "観測", "€µ"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_unicode_is_not_taken_for_a_code_page(saved, name, encoding):
    text = f"# {'=-' * 60}\nbuffers: {{weights: {{fields: {{{name}: 3}}}}}}"
    assert list(read_spec_file(saved("yaml", text.encode(encoding))).specs["weights"].fields) == [
        name
    ]


def one_replay(form, capacity="1000", obs="1", reserve="0"):
    return {
        "toml": f"reserve = {reserve}\n[buffers.replay]\ncapacity = {capacity}\nfields.obs = {obs}",
        "yaml": f"reserve: {reserve}\nbuffers:\n replay:\n  capacity: {capacity}\n"
        f"  fields:\n   obs: {obs}",
        "json": f'{{"reserve": {reserve}, "buffers": {{"replay":\n{{"capacity": {capacity},\n'
        f'"fields": {{"obs": {obs}}}}}}}}}',
    }[form]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("typed", "fix"),
    [
        ({"capacity": "100.000"}, "Write 100000, or 100"),
        ({"capacity": '"1.500k"'}, "Write 1500k, or 1.5k"),
        ({"capacity": '"1,500M"'}, "Write 1500M, or 1.5M"),
        ({"capacity": '"1,5M"'}, "write 1.5M"),
        ({"capacity": '"1:30"'}, "such as 4096"),
        ({"obs": "[1.024]"}, "Write 1024"),
        ({"obs": "[2,048]"}, "as in 2048|as 1000 or 1_000"),
        ({"obs": "[64, 1,000]"}, "as in 1000|as 1000 or 1_000"),
        ({"obs": "[3 224 224]"}, "a comma between axes|as 1000 or 1_000"),
        ({"obs": '"(2,048)"'}, "as in 2048"),
        ({"obs": '"0x10"'}, "write a list"),
        ({"reserve": "1.5"}, "Write '1.5GiB'"),
        ({"reserve": "2.0"}, "Write '2.0GiB'"),
        ({"reserve": "4096"}, "or '4096MiB'"),
        ({"reserve": '"1,5GB"'}, "write 1.5GB"),
    ],
    ids=str,
)
def test_a_number_with_two_readings_is_refused_with_its_fix(saved, form, typed, fix):
    with pytest.raises(shmbuf.SchemaError, match=fix):
        read_spec_file(saved(form, one_replay(form, **typed)))


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("buffers: {replay: {capacity: 100,000, fields: {o: 1}}}", "the comma in 100,000 ends"),
        ("buffers: {weights: {fields: {w: {bound: 10.000}}}}", "Write 10000, or 10"),
    ],
)
def test_other_numbers_with_two_readings(saved, text, fix):
    with pytest.raises(shmbuf.SchemaError, match=fix):
        read_spec_file(saved("yaml", text))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("capacity", ["1500", "1500.0", "1.5e3", "1.500E+3", '"1.5k"', '"1,500"'])
def test_a_number_with_one_reading_is_read(saved, form, capacity):
    read = read_spec_file(saved(form, one_replay(form, capacity, "[3,224,224]", "1.5e9")))
    assert read.specs == {"replay": ReplaySpec({"obs": Field((3, 224, 224))}, 1500)}
    assert read.plan_options == {"reserve": 1_500_000_000}


def test_the_first_of_several_merged_tables_wins(saved):
    text = "buffers: {weights: {fields: {<<: [{a: 1, b: 2}, {b: 3, c: 4}], c: 5}}}"
    fields = read_spec_file(saved("yaml", text)).specs["weights"].fields
    assert [(name, *field.shape) for name, field in fields.items()] == [
        ("b", 2),
        ("c", 5),
        ("a", 1),
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("run.json", '{"buffers": {"a\\nFORGED": {"kind": "replay", "nope": 1}}}'),
        ("run.json", '{"buffers": {"weights": {"fields": {"a\\nFORGED": null}}}}'),
        ("run.json", '{"buffers": {"weights": {"fields": {"a\\nFORGED": 1}}}}'),
        ("run.json", '{"buffers": {"a\\nFORGED": {"kind": "weights", "fields": {"a": 1}}}}'),
        ("run.yaml", "buffers: !a%0AFORGED 1"),
        ("a\nFORGED.toml", "nope = 1"),
        ("a\nFORGED.toml", None),
    ],
)
def test_no_name_starts_a_line_of_its_own(tmp_path, name, content):
    if content:
        (tmp_path / name).write_text(content)
    assert "\nFORGED" not in CliRunner().invoke(_shmbuf, ["plan", str(tmp_path / name)]).output


def test_the_stock_layouts_as_flags_give_the_known_sizes():
    buffers = report(f"{OFFPOLICY} --replay-buffer-n 512 {ROOMY}")["buffers"]
    assert [b["payload_bytes"] for b in buffers.values()] == [1_803_550_720, 225_443_840]
    assert report(f"appo {G1} --steps-per-env 24 {ROOMY}")["payload_bytes"] == 188_973_056


def test_standard_input_is_read_and_flags_beat_the_file():
    judged = report(
        f"- --processes 9 --no-guard {ROOMY}", input=(GOLDEN / "specs_v1.toml").read_text()
    )
    names = [part["name"] for part in judged["memory"]]
    assert (judged["processes"], "guard process" in names, "reserve" in names) == (9, False, True)


def test_the_exit_status_is_the_verdict_and_the_settings_printed_then_pass():
    job = f"{OFFPOLICY} --replay-buffer-n 512"
    assert run(f"{job} --shm-size 64m --backing shm").exit_code == 1
    docker = run(f"{job} --settings docker").stdout.replace("--memory", "--memory-limit")
    passed = run(f"{job} {docker}")
    assert (passed.exit_code, passed.stdout[:3]) == (0, "ok:")
    assert re.fullmatch(r"#SBATCH --mem=\d+[MG]\n", run(f"{job} --settings slurm").stdout)
    assert set(yaml.safe_load(run(f"{job} --settings compose").stdout)) == {"mem_limit", "shm_size"}
    assert "volumes" in yaml.safe_load(run(f"{job} --settings kubernetes").stdout)


def test_the_largest_flag_gives_a_value_that_fits_its_share():
    job = f"{OFFPOLICY} {ROOMY} --backing shm"
    steps = report(f"{job} --largest capacity --share 50%")["largest"]["steps_per_env"]
    at, past = (report(f"{job} --replay-buffer-n {n}") for n in (steps, steps + 1))
    assert at["segment_bytes"] <= 4 << 30 < past["segment_bytes"]
    envs = run(f"appo --obs-dim 9 --action-dim 2 --steps-per-env 1k {ROOMY} --largest envs")
    assert re.match(r"envs=[\d_]+ is the most for 'rollouts' in 75%", envs.stdout)
    assert run(f"{OFFPOLICY} --shm-size 64m --largest capacity").exit_code == 1
    assert report(f"{OFFPOLICY} --shm-size 64m --largest capacity")["largest"] is None


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("offpolicy --num-envs 4", "needs --obs-dim"),
        ("ofpolicy", "Did you mean 'offpolicy'?"),
        (f"appo {G1} --batch-size 4", "takes no --batch-size"),
        ("appo --num-envs 1.5", "whole number"),
        ("appo --memory-limit lots", "--memory-limit must be"),
        ("appo --largest envs --share 80", "50%"),
        ("appo --share 0.5", "--largest"),
        (f"{GOLDEN}/specs_v1.toml --num-envs 4", "not a file"),
    ],
)
def test_a_wrong_call_exits_with_2(arguments, words):
    result = run(arguments)
    assert result.exit_code == 2
    assert words in result.output


def test_the_spec_file_in_the_manual_is_valid(saved):
    manual = (Path(__file__).parents[2] / "docs" / "budget.md").read_text()
    example = re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1]
    assert list(report(f"{saved('toml', example)} {ROOMY}")["buffers"]) == ["rollouts", "replay"]
