"""What the names of a model's tensors tell of how they may be combined.

A buffer, such as BatchNorm's running variance, is a measurement. It must be averaged as it is: an
optimizer's step would carry it to a value that no client measured.
"""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase

# As torch, Keras, MXNet, Paddle, Flax and Haiku name them. Keras may add ":0".
_MEAN = re.compile(r"((running|moving)_mean|(^|[./])_?mean|mean_ema/(average|hidden))(:\d+)?$")
_VARIANCE = re.compile(r"((running|moving)_var(iance)?|(^|[./])_?var(iance)?|var_ema/(average|hidden))(:\d+)?$")
_PARAMETER = re.compile(r"weight|bias|kernel|coef|intercept|embedding|num_batches_tracked")
#: Spectral norm keeps the vectors u and v. Weight norm has a parameter `weight_v` too, so only u tells them apart.
_SPECTRAL_U = re.compile(r"(weight_|\._)u$")
#: The first of LoRA's two factors, as PEFT, torchtune and diffusers name it.
_LORA_A = re.compile(r"(lora_(?:embedding_)?)(A|a|down)\b")
_LORA_B = {"A": "B", "a": "b", "down": "up"}


def _patterns(marked: str | None) -> list[str]:
    return [pattern.strip() for pattern in (marked or "").split(",") if pattern.strip()]


def _matches(name: object, pattern: str) -> bool:
    return str(name) == pattern or fnmatchcase(str(name), pattern)


def is_variance(name: object) -> bool:
    return _VARIANCE.search(str(name)) is not None


def is_buffer(name: object, marked: str | None = None) -> bool:
    """Whether a tensor is named like a running statistic, or matches one of the patterns in `marked`.

    >>> is_buffer("bn/moving_variance"), is_buffer("fc.weight"), is_buffer(3, "2,3")
    (True, False, True)
    """
    if is_variance(name) or _MEAN.search(str(name)):
        return True
    return any(_matches(name, pattern) for pattern in _patterns(marked))


def buffer_notes(names: Collection[object], marked: str | None) -> list[str]:
    """What users must hear when the names of their tensors leave it open which are buffers."""
    return _unsure_of_buffers(names, marked) + _stepped_spectral_vectors(names, marked)


def _unsure_of_buffers(names: Collection[object], marked: str | None) -> list[str]:
    if marked is not None:
        unmatched = [pattern for pattern in _patterns(marked) if not any(_matches(name, pattern) for name in names)]
        return [f"buffers: no tensor of the update matches {', '.join(unmatched[:5])}"] if unmatched else []
    if any(map(is_buffer, names)) or all(_PARAMETER.search(str(name)) for name in names):
        return []
    return [
        "no buffer could be found by name, so every tensor is stepped; list running statistics in the option "
        "buffers, by name or position, or set it to '' if there are none"
    ]


def _stepped_spectral_vectors(names: Collection[object], marked: str | None) -> list[str]:
    stems = [str(name)[:-1] for name in names if _SPECTRAL_U.search(str(name))]
    vectors = [name for stem in stems for name in (f"{stem}u", f"{stem}v") if name in names]
    if not (stepped := [name for name in vectors if not is_buffer(name, marked)]):
        return []
    return [
        f"warning: {', '.join(stepped[:6])} look like spectral norm's buffers, but are stepped as parameters; "
        "list them in the option buffers"
    ]


def factor_notes(names: Collection[object]) -> list[str]:
    """A warning if the names hold both factors of a LoRA adapter."""
    for name in names:
        if isinstance(name, str) and "lora_" in name:
            other = _LORA_A.sub(lambda found: found[1] + _LORA_B[found[2]], name)
            if other != name and other in names:
                return [
                    f"warning: LoRA's factors such as {name} and {other} are combined apart, and the product of their "
                    "means is not the mean of their products; freeze the first and send only the second, or send "
                    "their product"
                ]
    return []
