module rdsd/rds

go 1.19
