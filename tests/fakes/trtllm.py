"""trtllm-serve: /metrics lists the iterations since it was last asked, so it is empty when idle or frozen."""

from fake_server import Fake


class Trtllm(Fake):
    program = "trtllm-serve"
    reported = 0

    def listening(self):
        self.log("INFO:     Application startup complete.")

    def get(self, path):
        if path == "/metrics":
            iteration = {
                "iter": self.decoded,
                "numActiveRequests": self.running,
                "numQueuedRequests": self.waiting,
                "kvCacheStats": {"maxNumBlocks": 400, "usedNumBlocks": 100, "cacheHitRate": 0.5},
            }
            news, self.reported = self.decoded != self.reported, self.decoded
            return 200, [iteration] if news else []
        return {"/health": (200, ""), "/v1/models": self.models()}.get(path)


if __name__ == "__main__":
    Trtllm().main()
