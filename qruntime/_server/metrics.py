"""What Prometheus is shown."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from qruntime._engine.engine import Engine
from qruntime._server.worker import Job

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150)


class Metrics:
    def __init__(self, engine: Engine | None) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"qruntime_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(f"qruntime_{name}", text, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"qruntime_{name}_seconds", text, registry=registry, buckets=_SECONDS)

        self._requests = counter("requests", "Answers and embedding requests that have ended.", "finish_reason")
        self._prompt_tokens = counter("prompt_tokens", "Tokens of prompts, cached ones too.")
        if engine is None:
            return
        self._cached_tokens = counter("cached_tokens", "Tokens of prompts that the prefix cache held.")
        self._generated_tokens = counter("generated_tokens", "Tokens of answers.")
        self._drafted_tokens = counter("drafted_tokens", "Drafted tokens that were checked.")
        self._accepted_tokens = counter("accepted_tokens", "Drafted tokens that were right.")
        self._first_token = histogram("time_to_first_token", "From an answer's start to its first token.")
        self._duration = histogram("request_duration", "From an answer's start to its last token.")
        gauge("requests_running", "Answers that are being written.").set_function(lambda: engine.running)
        gauge("requests_waiting", "Answers in the queue.").set_function(lambda: engine.waiting)
        if scheduler := engine.scheduler:
            gauge("cache_bytes", "KV pages and recurrent states in use.").set_function(scheduler.bytes_in_use)
            gauge("cache_limit_bytes", "The budget for those.").set(scheduler.budget)

    def record_embedding(self, tokens: int) -> None:
        self._requests.labels("stop").inc()
        self._prompt_tokens.inc(tokens)

    def record_job(self, job: Job) -> None:
        for request in (answer.request for answer in job.answers):
            self._requests.labels(request.finish_reason).inc()
            self._prompt_tokens.inc(len(request.prompt))
            self._cached_tokens.inc(request.cached_tokens)
            self._generated_tokens.inc(len(request.tokens))
            self._drafted_tokens.inc(request.drafted_tokens)
            self._accepted_tokens.inc(request.accepted_tokens)
            if request.tokens:
                self._first_token.observe(request.first_token_at - request.created_at)
                self._duration.observe(request.last_token_at - request.created_at)
