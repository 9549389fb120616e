# Fine-tunes as the eval `task` does, and then prunes attention heads in order of importance.
kind: heads
task: sst2
