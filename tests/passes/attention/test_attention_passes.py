import pytest
import torch
import torch.nn.functional as F

from tests.passes.helpers import matches, randn, step_ops


def attention(q, k, v, heads, **options):
    split = (x.view(*x.shape[:2], heads, -1).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*split, **options).transpose(1, 2).reshape(q.shape)


def attend(w, x, heads=2, **options):
    return attention(*F.linear(x, w).chunk(3, -1), heads, **options)


@pytest.mark.parametrize("options", [{}, {"scale": 0.01}])
@pytest.mark.parametrize(
    ("heads", "size", "op"),
    [
        (2, 40, "self_attention"),
        (3, 64, "self_attention"),
        (2, 72, "self_attention"),
        (2, 128, "self_attention"),
        (1, 512, "wide_attention"),
    ],
)
def test_self_attention(heads, size, op, options):
    weights, inputs = randn((3 * heads * size, 6)), randn((2, 20, 6))
    ops = step_ops(lambda w, x: attend(w, x, heads, **options), weights, inputs)
    assert ops == {"linear": 1, op: 1}


@pytest.mark.parametrize(
    ("size", "keys", "causal", "masked"),
    [(80, 90, 0, 0), (512, 90, 0, 0), (64, 154, 0, 0), (64, 90, 1, 0), (64, 90, 0, 1)],
)
def test_self_attention_near_miss(size, keys, causal, masked):
    def function(q, k, v, mask):
        return attention(q, k, v, 2, is_causal=bool(causal), attn_mask=mask if masked else None)

    inputs = randn((2, 90, 2 * size), (2, keys, 2 * size), (2, keys, 2 * size), (90, keys))
    assert matches("self_attention", function, [], inputs) == 0


def over_prompt(make_mask, size=72, keys=100):
    def function(x, prompt, marks):
        return attention(x, prompt, prompt.sin(), 2, attn_mask=make_mask(marks > 0))

    inputs = randn((2, 20, 2 * size), (2, keys, 2 * size), (2, 1, keys))
    return step_ops(function, [], inputs, conditioning=(1, 2))


@pytest.mark.parametrize(
    "make_mask",
    [
        lambda kept: kept[:, None],
        lambda kept: kept[:1, None].expand(2, 2, 20, -1),
        lambda kept: (~kept * -1e4).double().repeat_interleave(2, dim=0).view(2, 2, 1, -1),
    ],
    ids=["boolean", "one for all", "additive, for each head"],
)
def test_a_mask_on_a_prompts_keys_leaves_one_op_in_the_step(make_mask):
    assert over_prompt(make_mask) == {"padded_attention": 1}


@pytest.mark.parametrize(
    ("make_mask", "sizes"),
    [
        (lambda kept: torch.stack([kept, ~kept], 1), {}),
        (lambda kept: kept[:, None] | torch.eye(20, 100, dtype=torch.bool), {}),
        (lambda kept: kept[:, None], {"size": 128}),
        (lambda kept: kept[:, None], {"keys": 520}),
    ],
    ids=["by head", "by query", "wide heads", "many keys"],
)
def test_padded_attention_near_miss(make_mask, sizes):
    assert over_prompt(make_mask, **sizes) == {"scaled_dot_product_attention": 1}


def test_share_halves_takes_the_first_attention_of_each_branch():
    def function(w, latent, other):
        x = latent.flatten(1, 2)
        return attend(w, x + attend(w, x)) * attend(w, other.flatten(1, 2))

    ops = step_ops(function, randn((240, 80)), randn((2, 4, 5, 80), (2, 4, 5, 80)))
    assert (ops["guided_self_attention"], ops["self_attention"]) == (2, 1)


@pytest.mark.parametrize("keys", [77, 154])
def test_share_halves_leaves_what_has_seen_the_prompt(keys):
    def function(w, latent, prompt):
        x = attend(w, latent.flatten(1, 2))
        return attend(w, x + attention(x, prompt, prompt, 2))

    ops = step_ops(function, randn((240, 80)), randn((2, 4, 5, 80), (2, keys, 80)))
    assert (ops["guided_self_attention"], ops["self_attention"]) == (1, 1)


def test_share_halves_leaves_joint_attention_and_what_is_beside_it():
    def function(w, latent, prompt):
        x = latent.flatten(1, 2)
        return attend(w, torch.cat([x, prompt], 1))[:, :20] + attend(w, x)

    ops = step_ops(function, randn((240, 80)), randn((2, 4, 5, 80), (2, 7, 80)), conditioning=(1,))
    assert ops["self_attention"] == 2 and "guided_self_attention" not in ops


def test_share_halves_leaves_a_block_by_itself():
    ops = step_ops(attend, randn((240, 80)), randn((2, 20, 80)))
    assert ops == {"linear": 1, "self_attention": 1}


def test_share_halves_looks_past_an_adapter_that_attends_outside_the_step():
    def function(w, latent, picture):
        adapted = attend(w, picture)
        return attention(attend(w, latent.flatten(1, 2)), adapted, adapted, 2)

    inputs = randn((2, 4, 5, 80), (2, 7, 80))
    assert matches("share_halves", function, randn((240, 80)), inputs, conditioning=(1,)) == 1
