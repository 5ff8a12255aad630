"""SGLang: its health routes pass on any output, and give 503 when there is none."""

import time

from fake_server import Fake, metrics_page


class Sglang(Fake):
    program = "sglang"
    open_routes = (*Fake.open_routes, "/health_generate")

    def add_arguments(self, parser):
        parser.add_argument("--enable-metrics", action="store_true")

    def load(self):
        self.log("[2026-12-25 05:15:58] Load weight begin. avail mem=110.21 GB")
        self.log("[2026-12-25 05:16:58] Load weight end. type=Qwen3ForCausalLM")

    def listening(self):
        self.log("[2026-12-25 05:17:10] The server is fired up and ready to roll!")

    def get(self, path):
        if path in ("/health", "/health_generate"):
            time.sleep(1 if self.frozen else 0)
            return 503 if self.frozen else 200, ""
        if path == "/metrics" and self.options.enable_metrics:
            samples = {
                "num_running_reqs": self.running,
                "num_queue_reqs": self.waiting,
                "token_usage": 0.25,
                'realtime_tokens_total{mode="decode"}': self.decoded,
                'realtime_tokens_total{mode="prefill_compute"}': self.prefilled,
            }
            return metrics_page("sglang:", samples)
        return self.models() if path == "/v1/models" else None


if __name__ == "__main__":
    Sglang().main()
