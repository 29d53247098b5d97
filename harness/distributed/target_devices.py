"""Detects the devices that a command will use. Their type is part of run ids, so it is resolved before planning."""

from commem.clip import devices
from commem.lazy import torch
from harness.distributed.connection import connect_to_ray, is_ray_initialized
from harness.execution.resources import Resources, count_cores, is_ray_job


def is_external_cluster(resources: Resources) -> bool:
    """Returns True if the runs will use a Ray instance that this command does not start."""
    has_cluster_address = resources.address != "local" if resources.address else is_ray_job()
    return not resources.no_ray and (is_ray_initialized() or has_cluster_address)


def detect_device_type(resources: Resources, with_model_names: bool) -> str:
    """Returns `cpu` or `cuda`. If `with_model_names` is True, the GPU model names replace `cuda`."""
    if resources.gpu_memory:
        return "cuda"
    if resources.device == "cpu" or (resources.device and not with_model_names):
        return resources.device
    if is_external_cluster(resources):
        with connect_to_ray(resources.address, []):
            from harness.distributed.nodes import query_gpu_types

            gpu_types = query_gpu_types(with_model_names)
    elif (resources.device or devices.has_gpu_driver()) and devices.choose_device(resources.device).type == "cuda":
        gpu_types = {torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())}
    else:
        gpu_types = set()
    return ", ".join(sorted(gpu_types)) if gpu_types and with_model_names else "cuda" if gpu_types else "cpu"


def count_devices(resources: Resources) -> int:
    """Returns the number of GPUs currently available to the command, or of cores if it runs on CPUs."""
    cuda = detect_device_type(resources, with_model_names=False) == "cuda"
    if resources.gpu_memory or (cuda and resources.no_ray):
        return 1
    if is_external_cluster(resources):
        with connect_to_ray(resources.address, []):
            import ray

            device_count = int(ray.cluster_resources().get("GPU" if cuda else "CPU", 0))
    else:
        device_count = torch.cuda.device_count() if cuda else count_cores()
    return max(1, min(device_count, resources.workers or device_count))
