"""Every private PyTorch name that plait uses. No other module may reach for one."""

import torch

check_linalg_info = torch.ops.aten._linalg_check_errors.default
