"""Llama, its adapters and the mixture of experts compute what their references do."""

import dataclasses

import pytest
import torch
from torch import nn

from factorbench.protocol import Turn
from factorbench.worker.torch_backend.splitting import repeated_blocks
from factorbench.workloads import llama, moe
from factorbench.workloads.llama import in_torch as llama_in_torch
from factorbench.workloads.moe.in_torch import Mixture
from tests.in_torch import built, step_on_meta, trainer
from tests.worker.turns import take_turn

pytestmark = pytest.mark.framework
THEIR_NAMES = {
    "embedding": "model.embed_tokens",
    "blocks": "model.layers",
    "head.0": "model.norm",
    "head.1": "lm_head",
    "first_norm": "input_layernorm",
    "second_norm": "post_attention_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "feed_forward.gate": "mlp.gate_proj",
    "feed_forward.widen": "mlp.up_proj",
    "feed_forward.narrow": "mlp.down_proj",
}
# From the config.json of Llama 3.1 8B.
ROTARY = {
    "rope_type": "llama3",
    "rope_theta": 500_000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}


def test_llamas_logits_are_those_of_hugging_faces_implementation():
    from transformers import LlamaConfig, LlamaForCausalLM

    # These heads are deep enough to have rotations that are kept, blended and slowed.
    shape = dataclasses.replace(llama.SHAPES["tiny"], width=128, tokens=256)
    torch.manual_seed(0)
    ours = llama_in_torch.model(shape)
    for parameter in ours.parameters():
        nn.init.normal_(parameter, mean=float(parameter.ndim == 1), std=0.15)
    sizes = {"vocab_size": 128, "hidden_size": 128, "intermediate_size": 112, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 131_072}
    rotary = ROTARY | {"original_max_position_embeddings": 8192}
    theirs = LlamaForCausalLM(LlamaConfig(**sizes, rms_norm_eps=1e-5, rope_parameters=rotary))
    weights = ours.state_dict()
    for our_name, their_name in THEIR_NAMES.items():
        weights = {name.replace(our_name, their_name): weight for name, weight in weights.items()}
    theirs.load_state_dict(weights)
    tokens = torch.randint(128, (2, 256))
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, rtol=1e-3, atol=1e-3)


def test_llama_with_all_of_its_layers_and_its_vocabulary_has_the_published_parameters():
    with torch.device("meta"):
        model = llama_in_torch.model(dataclasses.replace(llama.SHAPES["full"], layers=32, vocabulary=128_256))
    assert sum(parameter.numel() for parameter in model.parameters()) == 8_030_261_248


def test_llama_keeps_every_tensor_on_the_device():
    assert all(parameter.grad.is_meta for parameter in step_on_meta(built("llama", "tiny", 2)).parameters())


def test_lora_changes_only_its_adapters_which_are_a_small_share_of_the_full_model():
    training = built("llama_lora", "tiny", 4)
    before = {name: weight.clone() for name, weight in training.model.named_parameters()}
    take_turn(trainer(training), Turn(3))
    changed = {name for name, weight in training.model.named_parameters() if not weight.equal(before[name])}
    assert changed == {name for name in before if name.endswith(("down.weight", "up.weight"))}
    with torch.device("meta"):
        parameters = built("llama_lora", "full", 1).model.parameters()
    # Each of four layers has two adapters from 4,096 to 4,096 and two from 4,096 to 1,024. The head's go to 32,000.
    adapted = 4 * (2 * 8192 + 2 * 5120) + 4096 + 32_000
    assert sum(weight.numel() for weight in parameters if weight.requires_grad) == 16 * adapted


def test_a_mixture_gives_each_token_the_weighted_sum_of_its_two_best_experts():
    torch.manual_seed(0)
    mixture, x = Mixture(moe.SHAPES["tiny"]), torch.randn(2, 5, 32)
    for token, output in zip(x.flatten(0, 1), mixture(x)[0].flatten(0, 1), strict=True):
        scores, chosen = mixture.router(token).topk(2)
        parts = [
            weight * mixture.experts[index](token) for weight, index in zip(scores.softmax(0), chosen, strict=True)
        ]
        torch.testing.assert_close(output, sum(parts))


@pytest.mark.parametrize(("scores", "expected"), [([0, 0, 0, 0], 1), ([50, 50, 0, 0], 2)])
def test_the_balancing_loss_doubles_if_half_of_the_experts_get_every_token(scores, expected):
    mixture = Mixture(moe.SHAPES["tiny"])
    mixture.router.weight.data = torch.tensor(scores)[:, None].expand(4, 32) / 32
    output, balancing_loss = mixture(torch.ones(1, 6, 32))
    assert balancing_loss.item() == pytest.approx(expected)
    output.sum().backward()
    assert all(weight.grad is not None for weight in mixture.parameters()), "DDP waits for idle experts too"


def test_a_single_layer_is_never_a_block_to_shard():
    def block():
        return nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True), nn.Linear(2, 2))

    model = nn.ModuleDict({"stem": block(), "listed": nn.ModuleList([block()]), "two": nn.Sequential(block(), block())})
    assert list(repeated_blocks(model)) == [*model["listed"], *model["two"]]


@pytest.mark.parametrize("name", ["llama", "transformer"])
def test_most_of_the_work_has_fp8_operands_and_the_loss_stays_near_that_in_bf16(name):
    steppers = [trainer(built(name, "tiny", 4), levels={"precision": level}) for level in ("bf16", "fp8")]
    for stepper in steppers:
        stepper.model.eval()
    expected, losses = (take_turn(stepper, Turn(3)).losses for stepper in steppers)
    work = steppers[1].observe().multiply_adds
    assert work["float8_e4m3fn"] > sum(work.values()) / 2
    assert losses == pytest.approx(expected, rel=0.02)


def test_accumulating_two_batches_gives_the_update_of_one_that_is_twice_as_large():
    def weights_after_a_step(count):
        training = built("gpt", "tiny", 8)
        parts = list(zip(*(torch.as_tensor(array).chunk(count) for array in training.batches(0)[0]), strict=True))
        plain = lambda model: torch.optim.SGD(model.parameters(), 1)  # noqa: E731
        changes = {"batches": lambda _: parts, "optimizer": plain, "learning_rate": None, "clip_norm": None}
        stepper = trainer(dataclasses.replace(training, **changes), levels={"accumulate": str(count)})
        done = take_turn(stepper, Turn(1))
        return done.units, done.losses, nn.utils.parameters_to_vector(stepper.model.parameters())

    torch.testing.assert_close(weights_after_a_step(2), weights_after_a_step(1), rtol=1e-4, atol=1e-6)
