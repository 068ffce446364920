.PHONY: bench

# BENCH holds the arguments of bench/run.py.
bench: build
	@[ ! -f /etc/debian_version ] || tests/apt-install gcc golang-go libc6-dev libzmq3-dev perftest python3 qperf ucx-utils
	$(CARGO) build --release --example rate
	python3 bench/run.py $(BENCH)
