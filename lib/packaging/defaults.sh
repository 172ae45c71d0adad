# shellcheck shell=sh disable=SC2034
# What TOOL/packaging/settings.sh may set. Lists are separated by spaces.

summary='' description=''
# The program's other names, and its pages in man/.
links='' pages=''
# The directory that the program goes in: bin or sbin.
home=bin

# Relations beyond the libraries that the program links. These lists are separated by commas.
deb_depends='' deb_recommends='' deb_provides=''
rpm_depends='' rpm_recommends='' rpm_provides='' rpm_conflicts=''

# The Debian package whose names this one takes, and those of its files that are diverted, relative to /usr.
stock='' diverted=''
# Units that the first installation enables. None is ever started.
enabled=''
# Units that removal stops, in the order in which they start, and all that it disables.
stopped='' disabled=''

# Called with the staged tree in $DESTDIR, and "deb" or "rpm".
adjust_package() { :; }
