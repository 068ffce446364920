# The Python and Go libraries. The top-level Makefile includes this file.

WHEEL_DIR ?= $(TARGET)/wheel

.PHONY: wheel lint-python lint-go

wheel: $(VENV)/ready
	$(VENV)/bin/pip wheel --quiet --disable-pip-version-check --no-build-isolation --no-index \
	    --wheel-dir '$(WHEEL_DIR)' bindings/python

lint-python: $(VENV)/ready
	$(VENV)/bin/ruff check
	git ls-files '*.py' ':!bindings/python/tests' | xargs $(VENV)/bin/mypy --strict

lint-go:
	! git ls-files '*.go' | xargs gofmt -d | grep .
	for module in $$(git ls-files '*go.mod'); do (cd "$${module%/*}" && go vet ./...) || exit; done
