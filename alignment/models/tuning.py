"""Settings of the whole process that make training faster and change no result."""


def tune_process(device: str) -> None:
    pass
