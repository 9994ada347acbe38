# shellcheck shell=bash
# Sourced by the test scripts, from the root of the checkout.

apt_install() {
    if ! command -v apt-get >/dev/null; then
        echo "If tests fail, install what your system has for these Debian packages: $*"
        return
    fi
    local missing=() package
    for package in "$@"; do
        [ "$(dpkg-query -W -f='${Status}' "$package" 2>/dev/null)" = "install ok installed" ] ||
            missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    echo "Installing with apt-get, for the tests: ${missing[*]}"
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
    [ "$(id -u)" = 0 ] || apt=(sudo "${apt[@]}")
    "${apt[@]}" update
    "${apt[@]}" install --yes --no-install-recommends "${missing[@]}" >/dev/null
}

# An adapter, a browser and .venv, which it activates.
install_for_tests() {
    local packages=(mesa-vulkan-drivers libvulkan1 libegl1 libegl-mesa0 libgl1-mesa-dri git)
    python3 -c "import ensurepip" 2>/dev/null || packages+=(python3-venv)
    # Ubuntu's chromium is only a pointer to a snap, so there Playwright fetches its own.
    if grep -qsx "ID=debian" /etc/os-release; then packages+=(chromium); fi
    apt_install "${packages[@]}"
    [ -x .venv/bin/python ] || python3 -m venv .venv
    export VIRTUAL_ENV="$PWD/.venv" PATH="$PWD/.venv/bin:$PATH"
    # Compiling modules as they are first imported saves minutes, also in the tests' child processes.
    unset PYTHONDONTWRITEBYTECODE
    pip install --quiet --no-compile --editable ".[test]" \
        --constraint "${CONSTRAINTS:-scripts/constraints.txt}"
    command -v chromium >/dev/null || playwright install --with-deps chromium
}
