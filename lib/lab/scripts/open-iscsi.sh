# Leaves Debian 11's iscsiadm in bin, in the current directory, with the libraries that Debian 12 has in other versions.
apt-get update -qq
apt-get download -qq open-iscsi libopeniscsiusr libisns0 libssl1.1
for deb in *.deb; do
	dpkg-deb -x "$deb" root
	rm "$deb"
done
mkdir bin
cat >bin/iscsiadm <<'END'
#!/bin/sh
root=${0%/*}/../root
LD_LIBRARY_PATH=$root/usr/lib/x86_64-linux-gnu:$root/lib/x86_64-linux-gnu exec "$root/sbin/iscsiadm" "$@"
END
chmod +x bin/iscsiadm
