"""From a run's `metrics.jsonl` to pages and terminal summaries. Nothing here imports torch."""
