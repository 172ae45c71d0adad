# shellcheck shell=bash
# The program itself says what may follow. If it has nothing to offer, file names do.
_rdmastor() {
	local IFS=$'\n' answer line
	COMPREPLY=()
	answer=$("$1" "--rdmastor-complete=${COMP_WORDS[*]:1:COMP_CWORD}" 2>/dev/null </dev/null) || return 0
	while read -r line; do
		[[ -z $line ]] || COMPREPLY+=("${line%%$'\t'*}")
	done <<<"$answer"
}
complete -o default -F _rdmastor @NAMES@
