"""Ollama: it answers with no model loaded, and any generation would load one."""

from fake_server import Fake


class Ollama(Fake):
    program = "ollama"

    def listening(self):
        address = f"127.0.0.1:{self.options.port}"
        self.log(f'time=2026-12-25T05:15:58Z level=INFO msg="Listening on {address} (version 0)"')

    def get(self, path):
        loaded = [{"name": self.model}] if self.asked else []
        return {"/": (200, "Ollama is running"), "/api/ps": (200, {"models": loaded})}.get(path)


if __name__ == "__main__":
    Ollama().main()
