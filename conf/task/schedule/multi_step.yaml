_target_: pointlight.models.MultiStepLR
_partial_: true
fractions: [0.3, 0.6, 0.8] # fractions of the run
factor: 0.1
