module driver

go 1.19

require rdsd/rds v0.0.0

replace rdsd/rds => ../../../bindings/go
