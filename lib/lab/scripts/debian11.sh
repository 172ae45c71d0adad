# Points apt, for the rest of the script, at Debian 11 on this machine's mirror. The machine's own lists stay as they are.
mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sort -u | sed -n 1p)
[[ $mirror ]] || { echo "apt has no package list from a Debian mirror: run apt-get update" >&2; exit 1; }
state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
mkdir -p "$state/lists/partial" "$state/none"
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror bullseye main" >"$state/sources.list"
: >"$state/status"
export APT_CONFIG=$state/apt.conf
cat >"$APT_CONFIG" <<END
Dir::Etc::SourceList "$state/sources.list";
Dir::Etc::SourceParts "$state/none";
Dir::State::Lists "$state/lists";
Dir::State::Status "$state/status";
Dir::Cache "$state";
APT::Sandbox::User "root";
END
