"""The [selftest] table of the settings."""

from pydantic import Field

from spark_agent.config.fields import Seconds, Section, SizeMib


class Selftest(Section):
    enabled: bool = True
    """Test the GPU after each boot and driver change, before the first worker starts."""
    required: bool = False
    """Hold workers when the test fails. A failure inside an image holds only that image's workers."""
    deadline_s: Seconds = Field(30.0, alias="deadline")
    """Give up on a GPU that has not finished by then. A healthy one takes under 5 s."""
    images: bool = True
    """Before a vLLM image's first start on a driver, test vLLM's own NVFP4 kernels inside it."""
    image_deadline_s: Seconds = Field(1200.0, alias="image_deadline")
    """Give up on the test inside an image after this long. It may have to compile kernels first."""
    image_memory_mib: SizeMib = Field(16384, alias="image_memory")
    """The memory that the test inside an image waits for, and may not pass."""
