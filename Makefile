PYTHON ?= python3
BIN := .venv/bin
# uv finds or downloads the Python that .python-version names. Without one, we get our own.
UV := $(or $(shell command -v uv),.uv/bin/uv)
# The environment holds its own ROS, which must not mix with a sourced one.
RUN := env -u PYTHONPATH -u AMENT_PREFIX_PATH -u LD_LIBRARY_PATH -u RMW_IMPLEMENTATION -u ROS_DISTRO
EXTRAS := train evaluate las e57 rerun ros-wheels test
OPEN3D_LIBRARIES := libegl1 libgl1 libgomp1 libusb-1.0-0
APT := apt-get update && apt-get install -y --no-install-recommends $(OPEN3D_LIBRARIES)

# The path reaches the shell as a variable, so that no character in it is interpreted.
unexport INPUT
export DEMO_INPUT := $(value INPUT)

.PHONY: demo test gpu environment pins

demo: environment
	$(RUN) $(BIN)/python -m usip_ros.demo $${DEMO_INPUT:+-- "$$DEMO_INPUT"}

# Tests of nodes mostly wait, so three workers suit two cores.
test: environment
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(RUN) $(BIN)/lint-imports
	$(RUN) $(BIN)/mypy
	$(BIN)/python -m compileall -q usip_core usip_ros cuda_ext
	$(RUN) OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 3 --dist worksteal -m "not slow"

# This runs in the Python at hand, since the pinned environment's torch may not fit the driver.
gpu:
	$(PYTHON) -m usip_core.cli bench --gpu
	$(PYTHON) -m pytest -m "gpu or (kernels and not slow)" test/ops test/runtime

environment: .venv/installed
	@$(RUN) $(BIN)/python -c 'import open3d' 2>/dev/null || { \
	  if [ "$$(id -u)" = 0 ]; then $(APT); else sudo -n sh -c '$(APT)' 2>/dev/null; fi; \
	  $(RUN) $(BIN)/python -c 'import open3d' || { \
	    echo "Open3D needs system libraries. Run: sudo sh -c '$(APT)'" >&2; exit 1; }; }

pins: | $(UV)
	$(UV) pip compile --quiet --upgrade --no-annotate --custom-compile-command "make pins" \
	  setup.py $(EXTRAS:%=--extra %) --group dev --output-file requirements.txt

.venv/installed: .python-version requirements.txt setup.py | $(UV)
	$(RUN) $(UV) venv --quiet --clear .venv
	$(RUN) $(UV) pip install --quiet --python $(BIN)/python --compile-bytecode \
	  --requirement requirements.txt --editable .
	touch $@

# Inside this directory, pyenv would refuse to start any Python but the one we do not have yet.
.uv/bin/uv:
	cd / && $(PYTHON) -m venv "$(CURDIR)/.uv"
	.uv/bin/python -m pip install --quiet uv
