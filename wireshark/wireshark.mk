# packaging/packaging.mk includes this file.

.PHONY: lint-lua

lint-lua:
	luacheck --config wireshark/luacheckrc wireshark/rdsd.lua
