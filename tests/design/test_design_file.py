import pytest
from hypothesis import given
from hypothesis import strategies as st

from factorbench.design import parse, values
from factorbench.errors import BadInput
from tests.support import command

HEAD = "workloads: [ncf]\n"


def form(text, platform="cpu"):
    return parse.parse(text, "study.yaml").forms[platform]


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("factors: {precision: [FP32, Float16]}", "factors: {precision: [fp32, fp16]}"),
        ("factors:\n  precision: fp32, bf16", "factors: {precision: [fp32, bf16]}"),
        ("factors: {precision: fp16}", "fixed: {precision: fp16}"),
        ("fixed: {precision: [fp16]}", "fixed: {precision: fp16}"),
        ("factors: {compiler: [off, on]}", "factors: {compiler: [none, 'on']}"),
        ("factors: {compiler: [False, True]}", "factors: {compiler: [none, 'on']}"),
        ("margin: 1e-3", "margin: 0.001"),
        ("blocks:\u00a03", "blocks: 3"),
        ("name: Gro\u0308ße", "name: Größe"),
        ("margin: 5%", "margin: 0.05"),
        ("Blocks: 1e1", "blocks: 10"),
        ("blocks: '010'", "blocks: 10"),
        ("timeout: 1h30m", "timeout: 5400"),
        ("fixed: {interconnect: Socket@1000 Mbps}", "fixed: {interconnect: socket@1gbit}"),
        ("factors: {env.NCCL_P2P_DISABLE: [off, on]}", "factors: {env.NCCL_P2P_DISABLE: [0, 1]}"),
        ("fixed: {<<: {size: tiny, devices: 1}, devices: 2}", "fixed: {size: tiny, devices: 2}"),
    ],
)
def test_a_design_is_read_as_meant(typed, clean):
    assert form(HEAD + typed) == form(HEAD + clean)


def test_a_variables_values_keep_their_spelling():
    assert form(HEAD + "factors: {env.My_Rate: [1e-3, on, 010, 'a,b']}").factors == {
        "env.My_Rate": ("1e-3", "on", "010", "a,b")
    }


@pytest.mark.parametrize("typed", ["ResNet50:TF", "[resnet50: tensorflow]", "[{name: resnet50:tensorflow}]"])
def test_a_workload_may_be_typed_in_several_ways(typed):
    assert [each.label for each in form(f"workloads: {typed}").workloads] == ["resnet50:tensorflow"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + "factors:\n  precison: [fp32, fp16]", "3: unknown factor 'precison'; did you mean 'precision'?"),
        (HEAD + "factors:\n  precision:\n    - fp32\n    - fp61", "5: unknown precision 'fp61'; did you mean 'fp16'?"),
        (HEAD + "block: 3", "2: unknown key 'block'; did you mean 'blocks'?"),
        ("workloads: [resnet5]", "1: unknown workload 'resnet5'; did you mean 'resnet50'?"),
        ("workloads: [ncf:tensorflow]", "1: workloads: ncf has no tensorflow form"),
        (HEAD + "blocks: 3\nBlocks: 4", "3: duplicate key 'blocks', first on line 2"),
        (HEAD + "blocks: 2.5", "2: blocks: expected a whole number"),
        (HEAD + "blocks:", "2: blocks has no value"),
        (HEAD + "margin: 2", "2: margin: expected a margin such as 2% or 0.02"),
        (HEAD + "precision: fp16", "2: 'precision' belongs under `factors` or `fixed`"),
        (HEAD + "factors: {precision: [fp16, FP16]}", "2: precision lists 'fp16' twice"),
        (HEAD + "factors: {size: [tiny, small]}\nfixed: {size: tiny}", "3: 'size' is both a factor and fixed"),
        (HEAD + "factors: {devices: [1, 2]}", "2: varying `devices` needs `scaling: weak`"),
        (HEAD + "factors: {interconnect: [nvlink, host]}", "2: unknown interconnect 'nvlink'; use 'p2p'"),
        (HEAD + "factors: {interconnect: [shm, socket@fast]}", "2: interconnect: expected a rate"),
        (HEAD + "factors: {interconnect: [p2p, shm]}", "2: interconnect 'shm' exists on cpu only"),
        (HEAD + "factors: {NCCL_ALGO: [Ring, Tree]}", "2: unknown factor 'nccl_algo'; did you mean 'env.NCCL_ALGO'?"),
        (HEAD + "cpu:\n  fixed: {sise: tiny}", "3: unknown factor 'sise'"),
        (HEAD + "name: ../elsewhere", "2: name: '../elsewhere' will name a folder"),
        (HEAD + "fixed:\n\tsize: tiny", "3: not valid YAML"),
        (HEAD + "seed: !!python/object/apply:os.getpid []", "2: a design takes no tags"),
        (HEAD + "blocks: 1000000", "2: 1 cells in 1,000,000 blocks make 1,000,000 trials, and the limit is 100,000"),
        ("blocks: 3", "1: the design has no `workloads`"),
        ("", "1: the design is empty"),
    ],
)
def test_a_wrong_design_gets_its_file_line_and_cause(text, message):
    with pytest.raises(BadInput) as raised:
        parse.parse(text, "study.yaml")
    assert str(raised.value).startswith(f"study.yaml:{message}")


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(12))
MERGE_BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{', '.join([f'*a{n}'] * 9)}]}}\n" for n in range(12)
)


@pytest.mark.parametrize("text", [BOMB, MERGE_BOMB, "workloads: &a [*a]", "workloads: " + "[" * 3000 + "]" * 3000])
def test_a_design_that_expands_without_bound_is_refused(text):
    with pytest.raises(BadInput, match=r"expands to more than|nested too deeply"):
        parse.parse(text, "study.yaml")


def test_a_huge_factorial_is_refused_before_it_is_enumerated():
    with pytest.raises(BadInput, match="the limit is 100,000"):
        form(HEAD + "factors:\n" + "".join(f"  env.V{n}: [0, 1]\n" for n in range(60)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_design_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "study.yaml").write_bytes("# Größe\r\nworkloads: [ncf]\r\nblocks: 4\r\n".encode(encoding))
    assert parse.read(str(tmp_path / "study.yaml")).forms["cpu"] == form(HEAD + "blocks: 4")


KEYS = st.sampled_from(["workloads", "factors", "fixed", "cpu", "timing", "devices", "blocks", "name", "<<", "env.A"])
TREES = st.recursive(
    st.sampled_from(["ncf", "2", "-1", "nan", "1e999", "~", "on", "''", "fp16", "ncf:"]),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{', '.join(items)}]")
        | st.dictionaries(KEYS, inner, max_size=3).map(lambda d: f"{{{', '.join(f'{k}: {v}' for k, v in d.items())}}}")
    ),
)


@given(st.dictionaries(KEYS, TREES))
def test_any_tree_gives_a_design_or_a_placed_error(tree):
    text = "\n".join(f"{key}: {value}" for key, value in ({"workloads": "ncf"} | tree).items())
    try:
        outcome = "study.yaml:" if parse.parse(text, "study.yaml").forms else ""
    except BadInput as error:
        outcome = str(error)
    assert outcome.startswith("study.yaml:")


@pytest.mark.parametrize(("text", "seconds"), [("8h", 28_800), ("08:00:00", 28_800), ("90", 90), ("1.5 hours", 5400)])
def test_durations(text, seconds):
    assert values.seconds(text) == seconds


@pytest.mark.parametrize("text", ["", "soon", "-1h", "0", "8 x", "1h30"])
def test_a_doubtful_duration_is_refused(text):
    with pytest.raises(ValueError, match="expected a duration"):
        values.seconds(text)


def test_a_wrong_design_exits_with_2_before_anything_starts(tmp_path):
    (tmp_path / "study.yaml").write_text(HEAD + "factors: {precison: [fp32]}")
    done = command("run", tmp_path / "study.yaml", "--out", tmp_path / "run")
    assert (done.status, done.out) == (2, "")
    assert "study.yaml:2: unknown factor" in done.err
    assert not (tmp_path / "run").exists()


def test_a_mistyped_bundled_name_gets_the_nearest():
    assert "did you mean 'interconnect'?" in command("plan", "interconect").err
