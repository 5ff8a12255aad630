"""ds4 upstream, which has only its log, or with --fork the Entrpi fork, which has metrics and refuses."""

import time

from fake_server import Fake, Refusal, metrics_page


class Ds4(Fake):
    program = "ds4-server"
    model = "deepseek-v4-flash"
    kind = "reasoning"

    def add_arguments(self, parser):
        parser.add_argument("--fork", action="store_true")

    def log(self, line):
        super().log(f"{time.strftime('%m%d %H:%M:%S')} ds4-server: {line}")

    def load(self):
        Fake.log(self, "ds4: CUDA backend initialized on NVIDIA GB10 (sm_121)")
        Fake.log(self, "ds4: CUDA host registration skipped: operation not supported")
        self.log("context buffers 1739.75 MiB (ctx=65536, backend=cuda)")

    def listening(self):
        self.log(f"listening on http://127.0.0.1:{self.options.port}")

    def stopping(self):
        self.log("shutdown requested, draining requests")

    def admit(self):
        if self.refusing:
            self.refused += 1
            self.log("cont admit rejected on memory floor")
            raise Refusal(503, "Server is temporarily at capacity for a request of this size")

    def before_prefill(self, tokens):
        self.span = f"chat ctx=0..{tokens}:{tokens}"
        if not self.options.fork:
            self.log(f"{self.span} prompt start")

    def after_token(self, count):
        if count % 50 == 0 and not self.options.fork:
            self.log(f"{self.span} gen={count} decoding chunk=20.10 t/s avg=20.50 t/s 2.439s")

    def after_request(self, count):
        self.log(f"{self.span} gen={count} finish=length 0.120s")

    def post(self, path, body):
        return super().post(path, {**body, "model": self.model})

    def get(self, path):
        if path == "/metrics" and self.options.fork:
            samples = {
                "requests_inflight": self.running + self.waiting,
                "queue_depth": self.waiting,
                "tokens_decoded_total": self.decoded,
                'tokens_prefilled_total{kind="computed"}': self.prefilled,
                'tokens_prefilled_total{kind="cached"}': 3 * self.prefilled,
                "spec_drafts_total": 4 * self.decoded,
                "spec_hits_total": 3 * self.decoded,
                'requests_total{outcome="completed"}': self.completed,
                'requests_total{outcome="failed"}': self.failed,
                "cont_admit_rejects_total": self.refused,
                "uptime_seconds": time.monotonic(),
            }
            return metrics_page("ds4_", samples)
        if path == "/v1/models":
            return 200, {"object": "list", "data": [{"id": self.model, "context_length": 65536}]}
        return None


if __name__ == "__main__":
    Ds4().main()
