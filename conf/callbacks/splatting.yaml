defaults:
  - default
  - _self_

confusion: null
clouds: null
checkpoints:
  monitor: val/psnr
densification:
  _target_: pointlight.callbacks.Densification
  strategy: ${strategy}
  max_count: null
  memory_share: 0.85
snapshots:
  _target_: pointlight.callbacks.GaussianExporter
  test_at: [7000]
  save_at: []
  preview_every: 5000
viewer: # callbacks.viewer.enabled=true serves a page on loopback
  _target_: pointlight.callbacks.BrowserViewer
  enabled: false
  port: 8080
  time_share: 0.2
sibr: # callbacks.sibr.enabled=true answers SIBR's remote viewer on loopback
  _target_: pointlight.callbacks.SibrViewer
  enabled: false
  port: 6009
  time_share: 0.2
