"""Outputs of the text encoders, the denoiser and the decoder, for inputs that are the same in every process.

The pipeline itself makes the calls, and only the values of their inputs are replaced. So the code that
answers is the code that is timed, and no error is carried from one call into the next.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from compilefast.bench.models.catalog import DENOISERS
from compilefast.bench.models.pipelines import images_of, pipelines_of
from compilefast.bench.worker.internals import float_tensors, map_tensors
from compilefast.bench.worker.patching import calls_intercepted, intercepted
from compilefast.engines.accelerator import accelerator_of

# The second step shows whether work that is reused between steps is right.
CHECKED_STEPS = 2
_SAMPLE_NAMES = ("sample", "hidden_states")
_CONDITIONING_NAMES = ("encoder_hidden_states", "text_embeds", "pooled_projections")


class Probe:
    """`dtype` is the workload's: inputs are rounded to it for the fp32 reference too."""

    def __init__(self, dtype: torch.dtype, count_flops: bool = False, seed: int = 0) -> None:
        self.flops = 0  # of the denoising loops, the calls that were passed over included
        self._dtype = dtype
        self._seed = seed
        self._count_flops = count_flops
        self._outputs: dict[str, list[np.ndarray]] = defaultdict(list)
        self._steps: Counter[str] = Counter()  # that each model has finished
        self._calls_in_step: Counter[str] = Counter()  # guidance may take a call of its own
        self._latest: dict[str, tuple[Any, int]] = {}
        self._noise: dict[str, torch.Tensor] = {}

    def run(self, model: Any, kwargs: dict[str, Any]) -> dict[str, np.ndarray]:
        pipes = pipelines_of(model)
        with ExitStack() as stack:
            for pipe, prefix in zip(pipes, ("", "refiner "), strict=False):
                stack.enter_context(intercepted(pipe, "encode_prompt", partial(self._encode, prefix)))
                stack.enter_context(intercepted(pipe.scheduler, "step", self._end_step))
                for name in ("controlnet", *DENOISERS):
                    stack.enter_context(calls_intercepted(pipe, name, partial(self._denoise, prefix + name)))
            stack.enter_context(intercepted(getattr(pipes[-1], "vae", None), "decode", self._decode))
            images = images_of(model(**kwargs, output_type="np"))
        if "decode" in self._outputs:  # all that follows the decoder, judged as strictly as one call
            self._outputs["image"].append(pixels_of(images).flatten())
        return {name: np.concatenate(parts) for name, parts in self._outputs.items()}

    def _encode(self, prefix: str, encode: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        embeddings = encode(*args, **kwargs)
        self._keep(f"{prefix}text", embeddings)
        return embeddings

    def _end_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._steps.update(self._calls_in_step.keys())
        self._calls_in_step.clear()
        return step(*args, **kwargs)

    def _denoise(self, name: str, module: Any, *args: Any, **kwargs: Any) -> Any:
        step, call = self._steps[name], self._calls_in_step[name]
        self._calls_in_step[name] += 1
        if step < CHECKED_STEPS:
            counter = _flop_counter() if self._count_flops else None
            noise = partial(self._sample_noise, step)
            args, kwargs = (*map_tensors(noise, args[:1]), *args[1:]), self._conditioned(kwargs, call)
            kwargs |= {key: map_tensors(noise, kwargs[key]) for key in _SAMPLE_NAMES if key in kwargs}
            with counter or nullcontext():
                output = module(*args, **kwargs)
            if (compiled := accelerator_of(module)) and compiled.role.feeds_unet:
                # As compilefast gives them to a pipeline's own call, so that the timed UNet is judged.
                output = map_tensors(lambda part: part.contiguous(memory_format=torch.channels_last), output)
            self._latest[name] = output, counter.get_total_flops() if counter else 0
            if name != "controlnet":  # its residuals show in the UNet's output
                self._keep(name, output[0])
        output, flops = self._latest[name]
        self.flops += flops
        return output

    def _sample_noise(self, step: int, sample: torch.Tensor) -> torch.Tensor:
        # Guidance gives a batch equal halves, whose work an engine may share. Each case gets a call.
        is_doubled = step > 0 and len(sample) % 2 == 0 and torch.equal(*sample.chunk(2))
        return self._shared_noise(sample, f"sample {step}", is_doubled)

    def _decode(self, decode: Callable[..., Any], latents: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        output = decode(self._noise_like(latents, "latents"), *args, **kwargs)
        self._keep("decode", output[0])
        return output

    def _conditioned(self, kwargs: dict[str, Any], call: int) -> dict[str, Any]:
        """Replace the text embeddings, by the same tensors at every step, as in a real loop."""
        result, side = dict(kwargs), " negative" * call
        for key, value in kwargs.items():
            if key in _CONDITIONING_NAMES and torch.is_tensor(value):
                result[key] = self._shared_noise(value, f"{key} {tuple(value.shape)}{side}")
            elif key == "added_cond_kwargs" and value is not None:
                result[key] = self._conditioned(value, call)
        return result

    def _shared_noise(self, tensor: torch.Tensor, label: str, is_doubled: bool = False) -> torch.Tensor:
        """One tensor wherever the loop has one, since an engine reuses and overlaps work by identity."""
        if label not in self._noise or self._noise[label].shape != tensor.shape:
            self._noise[label] = self._noise_like(tensor, label)
            if is_doubled:
                first, second = self._noise[label].chunk(2)
                second.copy_(first)
        return self._noise[label]

    def _noise_like(self, tensor: torch.Tensor, label: str) -> torch.Tensor:
        generator = torch.Generator().manual_seed(zlib.crc32(label.encode(), self._seed))
        return torch.empty_like(tensor).copy_(torch.randn(tensor.shape, generator=generator).to(self._dtype))

    def _keep(self, name: str, tensors: Any) -> None:
        self._outputs[name] += [tensor.float().cpu().numpy().flatten() for tensor in float_tensors(tensors)]


def pixels_of(images: Any) -> np.ndarray:
    """A pipeline's arrays or PIL images, as numbers from 0 to 1."""
    pixels = np.stack([np.atleast_3d(image) for image in images])
    return pixels.astype(np.float32) / (255 if pixels.dtype == np.uint8 else 1)


def _flop_counter() -> FlopCounterMode:
    def attention(query: Any, key: Any, value: Any, *_args: Any, **_kwargs: Any) -> int:
        return sdpa_flop_count(query, key, value)

    on_cpu = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return FlopCounterMode(display=False, custom_mapping={on_cpu: attention})
