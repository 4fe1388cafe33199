csv:
  _target_: pointlight.runs.ResumableCSVLogger
