<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="misstep" tests="1" failures="1" errors="0" time="0">
  <testsuite name="misstep" tests="1" failures="1" errors="0" time="0" skipped="0">
    <testcase classname="misstep" name="sample" time="0">
      <failure type="failed" message="memory-released was violated">  about:   A stored history of format 1, with an event of every type.
  error[memory-released]: batch 1's graph was still alive when batch 2 began: 12 saved tensors of
    282 bytes
    window 0, applied       rank 0  batch 1    ok             weight 0.3333
                            rank 1  batch 1    bad loss       weight 0        &lt;- nan_loss injected
    window 1, not applied   rank 0  batch 2    ok             weight 0
                            rank 1  batch 2    ok             weight 0        &lt;- here
                            rank 0  batch 3    bad gradient   weight 0        &lt;- grad_overflow injected
                            rank 1  batch 3    ok             weight 0
  fix:     drop the loss and the outputs before `continue`, and reset state that holds a graph
  origin:  first non-finite value in batch 1, rank 1, forward of loss (injected)
  run:     completed after 6 batches; 2 of 3 windows applied; final scale 512; peak 9.6 KiB; 1
           checkpoint saved, 0 refused; held-out accuracy 0.0%
  held:       accumulation-exact (2 windows), batch-used-once (2 windows),
              schedule-follows-updates (2 windows), scale-follows-policy (3 windows),
              patience-exact (2 windows), skip-is-noop (1 window), state-finite (3 windows),
              ranks-agree (3 windows), ranks-distinct (3 windows), no-deadlock (8 collectives),
              nan-only-when-injected (3 windows)
  not tested: recovers: that takes a fault that the run survives
              rerun-identical: that takes a second run that trains
              resume-identical: that takes a restart, which `misstep test` makes with --resume
              parameters-learn: that takes an update in a run without faults
              modes-consistent: that takes dropout or BatchNorm
              data-covered: that takes a DataLoader, or `Loop::epoch`
              checkpoint-kept: that takes two saves of the weights
  replay:  misstep check history.jsonl
</failure>
    </testcase>
  </testsuite>
</testsuites>
