import pytest
import torch
import torch.nn.functional as F

from tests.passes.attention import spellings
from tests.passes.attention.spellings import NORMS, ROPES, library_rms, no_norm, no_rope, stacked, written_rms
from tests.passes.helpers import compiled, matches, randn

BATCH, TEXT, IMAGE, HEADS, SIZE = 2, 3, 5, 3, 8
WIDTH, TOKENS = HEADS * SIZE, TEXT + IMAGE
FUSED = {"norm_rope": 1, "scaled_dot_product_attention": 1}


def split(x):
    return x.unflatten(-1, (-1, SIZE))


def attend(*parts, heads_first=False):
    return F.scaled_dot_product_attention(*(part if heads_first else part.transpose(1, 2) for part in parts))


def operands(table=(TOKENS, 1, SIZE), weight=SIZE):
    """Four norms' weights; then the tables, and the packed projections of both streams."""
    streams = (BATCH, TEXT, 3 * WIDTH), (BATCH, IMAGE, 3 * WIDTH)
    return list(randn((4, weight))[0].clone()), randn(table, table, *streams)


def work(function, weights, inputs, **options):
    """The step's ops but for views. The tables, which come first, last for the loop."""
    ops = compiled(function, weights, inputs, conditioning=(0, 1), **options).stages.step_ops
    return {name: count for name, count in ops.items() if name not in ("unflatten", "split_with_sizes")}


def normalized(stream, norm, q_weight, k_weight):
    q, k, v = map(split, stream.chunk(3, -1))
    return norm(q, q_weight), norm(k, k_weight), v


def turned_after_the_join(norm, rope):
    def function(a, b, c, d, cos, sin, text, image):
        pairs = zip(normalized(text, norm, a, b), normalized(image, norm, c, d), strict=True)
        q, k, v = (torch.cat(pair, 1) for pair in pairs)
        return attend(rope(q, cos, sin), rope(k, cos, sin), v)

    return function


@pytest.mark.parametrize("rope", [*ROPES, no_rope])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_every_rope(rope, dtype):
    weights, (cos, sin, *streams) = operands()
    weights, streams = ([x.to(dtype) for x in some] for some in (weights, streams))
    inputs = [cos, sin, *streams] if dtype is torch.float64 else [cos.float(), sin.float(), *streams]
    options = {} if dtype is torch.float64 else {"relative_error": 0.02}
    assert work(turned_after_the_join(written_rms, rope), weights, inputs, **options) == FUSED


@pytest.mark.parametrize("norm", [*NORMS, no_norm])
@pytest.mark.parametrize("rope", [stacked, no_rope])
def test_every_norm(norm, rope):
    assert work(turned_after_the_join(norm, rope), *operands()) == FUSED


@pytest.mark.parametrize("rope", [stacked, spellings.complex_product, spellings.assigned])
@pytest.mark.parametrize("table", [(SIZE,), (BATCH, TOKENS, 1, SIZE), (TOKENS, HEADS, SIZE)])
def test_tables_by_image_or_by_head(table, rope):
    assert work(turned_after_the_join(library_rms, rope), *operands(table)) == FUSED


@pytest.mark.parametrize("turns_text", [False, True])
def test_turned_before_the_join_with_heads_first(turns_text):
    def function(a, b, c, d, cos, sin, text, image):
        first, second = (
            [part.transpose(1, 2) for part in normalized(*stream)]
            for stream in ((image, written_rms, a, b), (text, written_rms, c, d))
        )
        first[:2] = [stacked(x, cos[TEXT:], sin[TEXT:]) for x in first[:2]]
        second[:2] = [stacked(x, cos[:TEXT], sin[:TEXT]) if turns_text else x for x in second[:2]]
        return attend(*(torch.cat(pair, 2) for pair in zip(first, second, strict=True)), heads_first=True)

    assert work(function, *operands((TOKENS, SIZE))) == FUSED


@pytest.mark.parametrize("in_place", [False, True])
def test_only_some_tokens_turn(in_place):
    def turn(x, cos, sin):
        if not in_place:
            return torch.cat([stacked(x[:, :3], cos, sin), x[:, 3:]], 1)
        x[:, 2:] = stacked(x[:, 2:], cos, sin)
        return x

    def function(a, b, c, d, cos, sin, text, image):
        q, k, v = normalized(image, spellings.layer, a, b)
        return attend(turn(q, cos, sin), turn(k, cos, sin), v)

    assert work(function, *operands((3, 1, SIZE))) == FUSED


@pytest.mark.parametrize("flat_rope", [False, True])
def test_a_norm_across_heads(flat_rope):
    def prepare(x, weight, cos, sin):
        x = library_rms(x, weight)
        return split(stacked(x, cos, sin)) if flat_rope else spellings.assigned(split(x), cos, sin)

    def function(a, b, c, d, cos, sin, text, image):
        q, k, v = image.chunk(3, -1)
        return attend(prepare(q, a, cos, sin), prepare(k, b, cos, sin), split(v))

    assert work(function, *operands((IMAGE, WIDTH) if flat_rope else (IMAGE, 1, SIZE), WIDTH)) == FUSED


@pytest.mark.parametrize("keys", [TEXT, IMAGE])
def test_keys_of_the_prompt_stay_out_of_the_step(keys):
    def function(a, b, k, v, q):
        return attend(split(library_rms(q, a)), split(library_rms(k, b)), split(v))

    inputs = randn((BATCH, keys, WIDTH), (BATCH, keys, WIDTH), (BATCH, IMAGE, WIDTH))
    program = compiled(function, randn((WIDTH,), (WIDTH,)), inputs, (0, 1), ["cross_attention"])
    assert (program.rewrites["norm_rope"], program.stages.step_ops["norm_rope"]) == (2, 1)


@pytest.mark.parametrize(
    "repeat",
    [
        lambda x: x[:, :, None].expand(-1, -1, HEADS, -1, -1).flatten(1, 2),
        lambda x: x.repeat_interleave(HEADS, 1),
        lambda x: x.transpose(1, 2).unsqueeze(3).repeat(1, 1, 1, HEADS, 1).flatten(2, 3).transpose(1, 2),
    ],
)
def test_shared_keys_that_a_cache_keeps(repeat):
    def function(a, b, c, d, cos, sin, text, image):
        q, k, v = (split(x).transpose(1, 2) for x in image.split([2 * WIDTH, 2 * SIZE, SIZE], -1))
        q, k = (spellings.sliced_halves(written_rms(x, w), cos, sin) for x, w in ((q, a), (k, b)))
        k = torch.cat([k.new_empty(0), k], -2)
        return attend(q, repeat(k), v.expand_as(q), heads_first=True), k

    ops = work(function, *operands((BATCH, 1, IMAGE, SIZE)))
    assert ops["norm_rope"] == 1


def test_keys_that_are_read_before_the_queries_are_transposed():
    def function(a, b, c, d, cos, sin, text, image):
        q, k, v = map(split, image.split([2 * WIDTH, 2 * SIZE, SIZE], -1))
        q, k = stacked(q, cos, sin), stacked(k, cos, sin)
        return attend(q, k.repeat_interleave(HEADS, 2), v.expand_as(q))

    assert work(function, *operands((IMAGE, 1, SIZE)))["norm_rope"] == 1


def test_q_and_k_with_different_tables_go_apart():
    def function(a, b, c, d, cos, sin, text, image):
        q, k, v = normalized(image, library_rms, a, b)
        return attend(stacked(q, cos, sin), stacked(k, sin, cos), v)

    assert work(function, *operands((IMAGE, 1, SIZE))) == FUSED | {"norm_rope": 2}


def test_blocks_share_a_derived_table():
    def function(cos, sin, x):
        for _ in range(3):
            x = attend(spellings.restacked(x, cos, sin), x, x).transpose(1, 2)
        return x

    inputs = randn((IMAGE, 1, SIZE), (IMAGE, 1, SIZE), (BATCH, IMAGE, HEADS, SIZE))
    ops = compiled(function, [], inputs).stages.step_ops
    assert (ops["norm_rope"], ops["stack"]) == (3, 1)


def swapped(x, order=(1, 0), sign=-1):
    parts = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([-parts[order[0]] if sign < 0 else parts[order[0]], parts[order[1]]], -1).flatten(-2)


def misassigned(x, cos, sin):
    first, second, cos, sin, y = x[..., 0::2], x[..., 1::2], cos[..., ::2], sin[..., ::2], torch.empty_like(x)
    y[..., 1::2] = first * cos - second * sin
    y[..., 0::2] = first * sin + second * cos
    return y


def two_cosines(x, cos, sin):
    first, second, sin = x[..., 0::2], x[..., 1::2], sin[..., ::2]
    parts = first * cos[..., 0::2] - second * sin, first * sin + second * cos[..., 1::2]
    return torch.stack(parts, -1).flatten(-2)


NEAR_MISSES = {
    "no sign": lambda x, cos, sin: x * cos + swapped(x, sign=1) * sin,
    "no swap": lambda x, cos, sin: x * cos + swapped(x, (0, 1)) * sin,
    "a difference": lambda x, cos, sin: x * cos - swapped(x) * sin,
    "a scaled add": lambda x, cos, sin: torch.add(x * cos, swapped(x) * sin, alpha=2),
    "another tensor": lambda x, cos, sin: x * cos + swapped(x.tanh()) * sin,
    "one angle a head": lambda x, cos, sin: x * cos[..., :1] + swapped(x) * sin[..., :1],
    "mixed pairs": lambda x, cos, sin: x * cos + torch.cat([-x[..., 1::2], x[..., 0::2]], -1) * sin,
    "assigned crosswise": misassigned,
    "two cosines": two_cosines,
    "the end turns": lambda x, cos, sin: torch.cat(
        [stacked(x[..., 4:], cos[..., 4:], sin[..., 4:]), x[..., :4]], -1
    ),
    "rounded afterwards": lambda x, cos, sin: stacked(x, cos, sin).half().double(),
    "a norm of two dimensions": lambda x, cos, sin: F.rms_norm(x, x.shape[-2:], None, 1e-3),
    "a join of heads": lambda x, cos, sin: torch.cat([x[:, :, 1:], x[:, :, :1]], 2),
    "one of a stack": lambda x, cos, sin: torch.stack([x, library_rms(x, None)], 2)[:, :, 1],
    "three runs": lambda x, cos, sin: torch.cat([x[:, 4:], x[:, 2:4], x[:, :2]], 1),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss(name):
    inputs = randn((IMAGE, 1, SIZE), (IMAGE, 1, SIZE), (BATCH, IMAGE, HEADS, SIZE))
    assert (
        matches("norm_rope", lambda cos, sin, x: attend(NEAR_MISSES[name](x, cos, sin), x, x), [], inputs)
        == 0
    )


@pytest.mark.parametrize(
    "prepare",
    [
        lambda x, w, cos, sin: library_rms(stacked(x, cos, sin), w),
        lambda x, w, cos, sin: stacked(stacked(x, cos, sin), sin, cos),
        lambda x, w, cos, sin: stacked(torch.cat([library_rms(x[:, :2], w), x[:, 2:]], 1), cos, sin),
    ],
)
def test_what_the_kernel_cannot_order_stays_in_the_graph(prepare):
    inputs = randn((IMAGE, 1, SIZE), (IMAGE, 1, SIZE), (BATCH, IMAGE, HEADS, SIZE))
    ops = work(lambda w, cos, sin, x: attend(prepare(x, w, cos, sin), x, x), randn((SIZE,)), inputs)
    assert ops["norm_rope"] == 1 and ops.keys() & {"stack", "cat"}


def test_halves_that_span_heads_are_left_alone():
    def function(cos, sin, x):
        return attend(split(spellings.sliced_halves(x, cos, sin)), split(x), split(x))

    assert (
        matches("norm_rope", function, [], randn((IMAGE, WIDTH), (IMAGE, WIDTH), (BATCH, IMAGE, WIDTH))) == 0
    )
