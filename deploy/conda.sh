# shellcheck shell=bash
# Environments from conda-forge, for the scripts that build and test. Source it.

# Every clone shares what is there.
cache=${XDG_CACHE_HOME:-$HOME/.cache}/muster

has_conda() { command -v micromamba mamba conda >/dev/null; }

# Makes an environment of the cache with these packages, unless that has been done.
from_conda_forge() { # NAME PACKAGE...
  local prefix=$cache/$1
  [[ $(cat "$prefix/conda-packages" 2>/dev/null) != "${*:2}" ]] || return 0
  has_conda || return
  echo "dev: installing ${*:2} into $prefix" >&2
  rm -rf "$prefix"
  "$(type -P micromamba mamba conda | head -n 1)" create -qy -p "$prefix" \
    --override-channels -c conda-forge "${@:2}" >&2 || return
  echo "${*:2}" >"$prefix/conda-packages"
}
