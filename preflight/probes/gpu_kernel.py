"""Starts CUDA on one GPU and runs a kernel."""

from msgspec.structs import replace

from preflight.model.gpu_work import KernelRun
from preflight.model.settings import Device
from preflight.probes.cuda_devices import CudaDriverError, cuda_uuids, take_device
from preflight.probes.probe import Probe

_COUNT = 4096


class RunKernel(Probe[KernelRun]):
    device: Device
    gpu_uuid: str

    def run(self) -> KernelRun:
        import torch

        seen = KernelRun(torch_version=str(torch.__version__), torch_cuda=torch.version.cuda)
        if self.device is Device.CUDA:
            try:
                # torch would turn the driver's code into a sentence, or into "no GPUs".
                cuda_uuids()
            except CudaDriverError as error:
                return replace(seen, driver_error=str(error), driver_code=error.code)
        try:
            seen = replace(seen, torch_targets=tuple(torch.cuda.get_arch_list()))
            device = take_device(self.device, self.gpu_uuid)
            total = (torch.arange(_COUNT, device=device) * 2 + 1).sum().item()
        except Exception as error:  # torch raises AssertionError and classes of its own here.
            return replace(seen, torch_error=str(error).strip()[:1000] or repr(error))
        return replace(seen, wrong=total != _COUNT**2)
