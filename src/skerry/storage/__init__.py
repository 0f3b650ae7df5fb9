"""Files and objects at any URL: buckets, retries and locks."""
