"""Which FlashAttention a GPU has. torch comes with version 2, and can hand its calls to 3 or 4 if installed."""

import logging
from collections.abc import Callable

import torch
from torch.nn import attention

from skerry.parallel.device import is_nvidia

log = logging.getLogger(__name__)
# By the major compute capability, fastest first.
_NEWER = {9: ("FA3", "FA4"), 10: ("FA4",)}


def works(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Whether FlashAttention can train heads of this width here, by torch's own account."""
    if device.type != "cuda":
        return False
    q = torch.empty(1, 1, 16, width, device=device, dtype=dtype, requires_grad=True)
    with torch.enable_grad():
        return torch.backends.cuda.can_use_flash_attention(
            torch.backends.cuda.SDPAParams(q, q, q, None, 0.0, True, False)
        )


def use_newest(device: torch.device, trial: Callable[[], None]) -> bool:
    """Turns on the fastest newer version that is installed, and with which `trial` does not raise. False if none."""
    major = torch.cuda.get_device_capability(device)[0]
    had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()
    for version in _NEWER.get(major, ()) if is_nvidia(device) else ():
        try:
            attention.activate_flash_attention_impl(version)
        except ModuleNotFoundError:
            continue
        except Exception as error:
            log.warning("%s is installed but does not load, so it is not used: %s", version, error)
            continue
        # These packages change faster than torch's bridge to them, so any error may come of a mismatch.
        try:
            torch.backends.cuda.enable_cudnn_sdp(False)  # torch would prefer it.
            trial()
        except Exception as error:
            log.warning("%s does not work with torch %s, so it is not used: %s", version, torch.__version__, error)
            attention.restore_flash_attention_impl()
            torch.backends.cuda.enable_cudnn_sdp(had_cudnn)
            continue
        log.info("Attention uses FlashAttention %s.", version.removeprefix("FA"))
        return True
    return False
