# Leaves vmlinuz, lib/modules and release in the current directory.
# Debian's kernel is unpacked, never installed, so this machine boots as before.
# $1 is the series, such as 6.12, and $2 the package that depends on its newest image.
series=$1

apt-get update -qq || echo "some package lists could not be refreshed" >&2
image=$(apt-cache depends "$2" | sed -n 's/.*Depends: //p')
release=${image#linux-image-}
kbuild=$(apt-cache depends "linux-headers-$release" | grep -o 'linux-kbuild-.*')
apt-get download -qq -o APT::Sandbox::User=root "$image" "linux-headers-$release" \
	"linux-headers-${release%-amd64}-common" "$kbuild" "linux-source-$series"
for deb in *.deb; do
	dpkg-deb -x "$deb" root
	rm "$deb"
done
[[ -e root/lib ]] || ln -s usr/lib root/lib

# Debian ships Soft-RoCE but not Soft-iWARP, so siw is compiled from Debian's source.
headers=$PWD/root/usr/src/linux-headers-$release
mkdir siw
tar -xf "root/usr/src/linux-source-$series.tar.xz" -C siw --strip-components=5 \
	"linux-source-$series/drivers/infiniband/sw/siw"
sed -i -E "s#([ =])/usr/src/#\1$PWD/root/usr/src/#" "$headers/Makefile"
env -u MAKEFLAGS -u MAKELEVEL make -s -j"$(nproc)" -C "$headers" M="$PWD/siw" \
	CC=gcc CONFIG_RDMA_SIW=m CONFIG_DEBUG_INFO_BTF_MODULES= modules
install -D siw/siw.ko "root/lib/modules/$release/extra/siw.ko"

mkdir lib
mv root/lib/modules lib/
mv "root/boot/vmlinuz-$release" vmlinuz
rm -rf root siw
depmod -b . "$release"
echo "$release" >release
