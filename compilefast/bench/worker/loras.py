"""Seeded random LoRAs and the scales of adapters, which go into a pipeline through diffusers' own methods."""

from typing import Any

import torch

from compilefast.bench.results import Request
from compilefast.bench.traffic import LORA_RANK

TARGETS = ("to_q", "to_k", "to_v", "to_out.0")
STRENGTH = 0.5  # the norm of a weight's change, over that of a weight that keeps its input's variance


class Loras:
    """Made before any variant is applied, which might rename the denoiser's layers."""

    def __init__(self, pipe: Any, device: str, dtype: torch.dtype) -> None:
        self._denoiser = "unet" if hasattr(pipe, "unet") else "transformer"
        self._shapes = {
            f"{self._denoiser}.{name}": (layer.out_features, layer.in_features)
            for name, layer in getattr(pipe, self._denoiser).named_modules()
            if name.endswith(TARGETS) and isinstance(layer, torch.nn.Linear)
        }
        self._device = device
        self._dtype = dtype
        self._loaded: set[int] = set()
        self._active: tuple[int | None, float] = (None, 1.0)
        self.adapter_scale = 1.0  # a ControlNet's has to be given to the call

    def differ_from(self, request: Request) -> bool:
        return (request.lora, request.scale) != self._active or request.adapter_scale != self.adapter_scale

    def set_for(self, request: Request, pipe: Any) -> None:
        if request.adapter_scale != self.adapter_scale and not hasattr(pipe, "controlnet"):
            pipe.set_ip_adapter_scale(request.adapter_scale)
        self.adapter_scale = request.adapter_scale
        if (request.lora, request.scale) == self._active:
            return
        if request.lora is None:
            pipe.unload_lora_weights()  # even a disabled one costs time
            self._loaded.clear()
        else:
            name = f"lora{request.lora}"
            if request.lora not in self._loaded:
                weights = self._weights(request.lora, getattr(pipe, self._denoiser).dtype)
                # Without the option, peft would first fill the new layers with random numbers on the host.
                pipe.load_lora_weights(weights, name, low_cpu_mem_usage=True)
                self._loaded.add(request.lora)
            pipe.set_adapters([name], [request.scale])
        self._active = request.lora, request.scale

    def _weights(self, seed: int, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """Rounded to the workload's dtype first, so that the fp32 reference gets the same values."""
        generator = torch.Generator(self._device).manual_seed(seed)

        def matrix(rows: int, columns: int, gain: float) -> torch.Tensor:
            values = torch.randn(rows, columns, generator=generator, device=self._device)
            return (values * gain / columns**0.5).to(self._dtype).to(dtype)

        weights = {}
        for name, (outputs, inputs) in self._shapes.items():
            weights[f"{name}.lora_A.weight"] = matrix(LORA_RANK, inputs, 1.0)
            weights[f"{name}.lora_B.weight"] = matrix(outputs, LORA_RANK, STRENGTH)
        return weights
