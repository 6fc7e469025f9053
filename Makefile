# Each target installs what it needs and this Debian host lacks. Those that run containers need
# root, and use sudo if they don't have it.

.PHONY: build demo test test-k8s test-vm lint docs bench storm fuzz package test-package

build:
	cargo build --locked --release

demo:
	scripts/setup demo
	cargo build --locked
	scripts/demo

# Tests spend much of their time waiting for programs. With check-layers among the others, its
# features of syn would have the programs built a second time.
test: export RUST_TEST_THREADS ?= $(shell echo $$((2 * $$(nproc))))
test:
	scripts/setup test upgrade
	cargo build --locked
	scripts/cargo-as-root test --locked --no-fail-fast \
		-p allocator-lib -p devlease-settings -p devlease-ip -p devlease-transfer -p devlease-vendors \
		-p devlease-config -p devlease -p devlease-nri -p test-bundles -p write-reference
	cargo test --locked -p check-layers

test-k8s:
	scripts/test-k8s

test-vm:
	scripts/setup vm
	cargo build --locked -p devlease -p devlease-nri -p test-bundles --bins
	scripts/test-vm

lint:
	scripts/setup lint
	scripts/lint

docs:
	cargo run --locked --quiet -p write-reference

bench: build
	scripts/setup bench
	scripts/cargo-as-root bench --locked -p allocator-lib -p test-bundles --bench '*'
	cargo test --locked --release -p allocator-lib --lib -- --ignored --nocapture trace_is_replayed growth_is_measured

# DEVLEASE_BIN_DIR, an absolute path, names other programs than the checkout's.
OPERATIONS = 1000000
SEED = 1
storm: $(if $(DEVLEASE_BIN_DIR),,build)
	scripts/setup test
	scripts/cargo-as-root bench --locked -p test-bundles --bench kills -- light $(OPERATIONS) $(SEED)

fuzz:
	scripts/fuzz

package: build
	scripts/setup package
	scripts/package "$${CARGO_TARGET_DIR:-target}/release" dist
	scripts/package-arm64 dist/arm64

# With DIST=dist, it tests what `make package` has built.
test-package:
	scripts/setup test package lintian upgrade
	scripts/test-package $(DIST)
