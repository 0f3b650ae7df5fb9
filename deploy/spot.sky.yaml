# A SkyPilot job for a spot machine that joins a run. docs/clusters.md has the command.
name: skerry-site

workdir: .

resources:
  accelerators: L4:1
  use_spot: true
  disk_size: 200

envs:
  STORE: null
  AWS_REGION: us-east-1
  # Each machine that replaces a preempted one takes over its name, so the run shows one island.
  ISLAND: spot

secrets:
  SKERRY_SECRET: null
  AWS_ACCESS_KEY_ID: null
  AWS_SECRET_ACCESS_KEY: null

setup: |
  pip install uv
  uv venv --python 3.12 --allow-existing ~/skerry-env
  uv pip install --python ~/skerry-env .

run: |
  ~/skerry-env/bin/skerry launch "$STORE" --diloco.island "$ISLAND" --run.dir ~/skerry-run
