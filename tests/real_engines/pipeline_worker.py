"""A vLLM worker class that lets a later pipeline stage serve on a CPU. It is loaded by vLLM, not by pytest.

The buffers for the stage before are made in a warm-up run, which the CPU back end skips in eager mode.
"""

from vllm.v1.worker.cpu_worker import CPUWorker


class Worker(CPUWorker):
    def load_model(self, *arguments, **options):
        super().load_model(*arguments, **options)
        runner = self.model_runner
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
            batch_size=runner.max_num_tokens, dtype=runner.model_config.dtype, device=runner.device
        )
