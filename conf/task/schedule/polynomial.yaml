_target_: pointlight.models.PolynomialLR
_partial_: true
power: 0.9
