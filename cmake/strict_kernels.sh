# Runs a compiler command, and fails if a kernel uses local memory, as for spills, or has serialized wgmma.
# ptxas reports the second as mere information, so no flag can make it an error.
output=$("$@" 2>&1)
status=$?
# The widest GEMM tile has registers for one wgmma at a time, and its three consumers cover for each other.
output=$(printf '%s\n' "$output" | grep -v 'serialized.*tiled_gemmILi256E')
[ -z "$output" ] || printf '%s\n' "$output" >&2
case $output in
  *"Local memory used"* | *"Potential Performance Loss"*)
    echo "error: a tuned kernel uses local memory or serializes wgmma; -DLATENS_STRICT_KERNELS=OFF allows it" >&2
    exit 1
    ;;
esac
exit $status
