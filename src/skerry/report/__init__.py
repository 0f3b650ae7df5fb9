"""From a run's `metrics.jsonl` to pages, terminal summaries and trackers. Nothing here imports torch."""
