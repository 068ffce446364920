# Checks of the C code. packaging/packaging.mk includes this file.

.PHONY: lint-c c-from-git

C_WARNINGS := -Wall -Wextra -Werror -Ibindings/c

# Some warnings come only from the optimiser, so every file is compiled.
lint-c:
	git ls-files '*.c' | xargs -P 2 -n 1 $(CC) $(C_WARNINGS) -O2 -S -o /dev/null
	$(CC) $(C_WARNINGS) -std=c99 -pedantic -Wconversion -Wshadow -fanalyzer -S -o /dev/null bindings/c/example.c
	$(CC) $(C_WARNINGS) -std=c99 -pedantic -Wstrict-prototypes -fsyntax-only bindings/c/rdsd.h
	$(CXX) $(C_WARNINGS) -std=c++11 -pedantic -fsyntax-only -x c++ bindings/c/rdsd.h

# Clones the last commit, builds and installs it from nothing, and runs the C example.
c-from-git:
	$(CARGO) build --workspace --bins --lib
	$(CARGO) test --workspace --test e2e -- --ignored c_library::
