#compdef @NAMES@
# The program itself says what may follow. If it has nothing to offer, file names do.
local answer
local -a offers
answer=$($words[1] "--rdmastor-complete=${(pj:\n:)${(@)words[2,CURRENT]}}" 2>/dev/null </dev/null) || answer=
if [[ -z $answer ]]; then
	compset -P '--*='
	_files
	return
fi
offers=("${(@f)answer}")
offers=("${(@)offers/$'\t'/:}")
_describe -t options option offers
