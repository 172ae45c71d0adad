# Packs the file initrd in the current directory. $1 is the kernel's directory, $2 the text of /init.
mkdir -p initramfs/{bin,modules,lower,rw,new}
cp "$(command -v busybox)" initramfs/bin/
modprobe -d "$1" -S "$(<"$1/release")" -a --show-depends virtio_pci virtio_net 9pnet_virtio 9p overlay |
	awk '$1 == "insmod" && !seen[$2]++ {print $2}' | while read -r module; do
	name=$(basename "$module" .xz)
	xz -dcf "$module" >"initramfs/modules/$name"
	echo "$name"
done >initramfs/modules/order
printf '%s' "$2" >initramfs/init
chmod +x initramfs/init
(cd initramfs && find . | cpio -o -H newc --quiet) >initrd
rm -r initramfs
