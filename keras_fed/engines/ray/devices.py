"""What an actor's TensorFlow may do with the GPUs of its node."""


def environment(gpus: float) -> dict[str, str]:
    """The variables for an actor with so many GPUs. They are set before its process imports TensorFlow.

    Ray narrows the visible GPUs only for an actor that asks for some. TensorFlow takes all the memory of each that it
    sees, which leaves none for the other actors that share it.
    """
    return {"TF_FORCE_GPU_ALLOW_GROWTH": "true"} if gpus else {"CUDA_VISIBLE_DEVICES": "-1"}
