# Everything that is done inside a checkout. Its hooks and config are the worker's, so this runs as a worker would.
# Arguments: the action, the checkout, the mirror, the branch, and the action's own. Results go to descriptor 3.
set -eu
action=$1 checkout=$2 mirror=$3 branch=$4
shift 4
exec 3>&1 1>&2
export GIT_LFS_SKIP_SMUDGE=1 GIT_TERMINAL_PROMPT=0 GIT_OPTIONAL_LOCKS=0 LC_ALL=C
# Git must not take a repository further up for a checkout whose .git is gone.
export GIT_CEILING_DIRECTORIES="${checkout%/*}"

quoted() { printf "'%s'" "$(printf %s "$1" | sed "s/'/'\\\\''/g")"; }
# The mirror may be another user's.
upload_pack="git -c $(quoted "safe.directory=$mirror") upload-pack"

has() { git rev-parse -q --verify "$1" >/dev/null; }

fetch() {
    git -c gc.auto=0 fetch -q --prune --update-shallow --no-recurse-submodules --upload-pack "$upload_pack" \
        "$@" -- "$mirror" '+refs/heads/*:refs/remotes/origin/*'
}

delete() {
    if [ -e "$1" ]; then
        rm -rf "$1" 2>/dev/null || { chmod -R u+rwx "$1" && rm -rf "$1"; }
    fi
}

# Sets $uncommitted and $unpushed, for the repository in the current folder and these arguments of rev-list.
inspect() {
    uncommitted=$(git status --porcelain --untracked-files=normal --ignore-submodules=none) || exit
    # The status leaves out a file that is marked assume-unchanged or skip-worktree.
    uncommitted=$uncommitted$(git ls-files -v | sed -n '/^[a-zS]/p')
    # A tag that came from the mirror may be on none of its branches.
    tags=$(git --git-dir="$mirror" for-each-ref --format='^%(objectname)' refs/tags) || exit
    unpushed=$(echo "$tags" | git rev-list -n 1 --ignore-missing --stdin "$@") || exit
}

# Only what origin has can be checked out again. An annotated tag is an object, and no commit.
inspect_checkout() { inspect --objects --exclude='refs/remotes/*' --all --not --remotes=origin; }

refuse_work() {
    if [ -n "$uncommitted$unpushed" ]; then
        echo "$PWD has a .git of its own, and holds unpushed work"
        exit 1
    fi
}

# Each commit's first parent is HEAD. The message is the branch that HEAD was on.
snapshot() {
    head=$(git rev-parse -q --verify HEAD) || head=
    commit=$(git -c user.name=buzz-gateway -c user.email=buzz-gateway@localhost commit-tree --no-gpg-sign \
        ${head:+-p "$head"} -m "$(git symbolic-ref -q HEAD || echo HEAD)" "$2")
    git update-ref "refs/saved/$1" "$commit"
}

forget_snapshots() { git for-each-ref --format='delete %(refname)' refs/saved | git update-ref --stdin; }

restore() {
    git fetch -q --update-head-ok -- "$1" '+refs/*:refs/*'
    on=$(git log -1 --no-show-signature --format=%s refs/saved/files)
    if [ "$on" = HEAD ]; then
        git update-ref --no-deref HEAD refs/saved/files^
    else
        git symbolic-ref HEAD "$on"
        if has refs/saved/files^; then git update-ref "$on" refs/saved/files^; fi
    fi
    git read-tree -u --reset refs/saved/files
    if has refs/saved/index; then git read-tree refs/saved/index; else git reset -q; fi
    for stash in $(git for-each-ref --sort=-version:refname --format='%(objectname)' refs/saved/stash); do
        git -c user.name=buzz-gateway -c user.email=buzz-gateway@localhost stash store -m restored "$stash"
    done
    forget_snapshots
}

case $action in
make) # The default branch, which is empty if there is none; a bundle to restore, or nothing.
    delete "$checkout.new"
    # The gateway saves attachments in another user's checkout through its group. A chmod would clear the setgid bit.
    if [ -g "${checkout%/*}" ]; then (umask g+rwx && mkdir -- "$checkout.new"); fi
    git init -q --initial-branch="$branch" -- "$checkout.new"
    cd "$checkout.new"
    printf '%s\n' "$mirror/objects" >.git/objects/info/alternates
    git remote add -- origin "$mirror"
    git config remote.origin.prune true
    git config remote.origin.uploadpack "$upload_pack"
    git config remote.origin.receivepack "echo 'origin is read-only: call the open_pull_request tool' >&2; false"
    fetch --tags
    git config "branch.$branch.remote" origin
    git config "branch.$branch.merge" "refs/heads/$branch"
    if [ -n "$1" ]; then git symbolic-ref refs/remotes/origin/HEAD "refs/remotes/origin/$1"; fi
    if has "refs/remotes/origin/$branch"; then
        git reset -q --hard "refs/remotes/origin/$branch"
    elif [ -n "$1" ]; then
        git reset -q --hard "refs/remotes/origin/$1"
    fi
    if [ -n "$2" ]; then restore "$2"; fi
    mv "$checkout.new" "$checkout"
    ;;
catch-up) # Says whether the checkout now holds everything that was pushed to its branch.
    cd "$checkout"
    fetch
    pushed=refs/remotes/origin/$branch
    if ! has "$pushed" || git merge-base --is-ancestor "$pushed" "refs/heads/$branch"; then
        echo yes >&3
    elif [ "$(git symbolic-ref -q HEAD)" = "refs/heads/$branch" ] && git merge -q --ff-only --no-autostash "$pushed"; then
        echo yes >&3
    fi
    ;;
unpushed) # Says whether it holds anything that the remote lacks.
    cd "$checkout"
    inspect_checkout
    if [ -n "$uncommitted$unpushed" ]; then echo yes >&3; fi
    ;;
export) # A line that describes the branch, and then a bundle if it has commits that the remote lacks.
    cd "$checkout"
    fetch
    uncommitted=$(git status --porcelain --untracked-files=normal)
    tip=$(git rev-parse -q --verify "refs/heads/$branch") || tip=none
    if has HEAD && ! git merge-base --is-ancestor HEAD "$tip"; then elsewhere=elsewhere; else elsewhere=; fi
    echo "$tip ${uncommitted:+uncommitted} $elsewhere" >&3
    if [ "$tip" != none ] && [ -n "$(git rev-list -n 1 "$tip" --not --remotes=origin)" ]; then
        git bundle create -q - "refs/heads/$branch" --not --remotes=origin >&3
    fi
    ;;
fetch)
    cd "$checkout"
    fetch
    ;;
save) # A bundle of all that the remote lacks, with uncommitted files and stashes. Nothing if there is none.
    cd "$checkout"
    fetch
    forget_snapshots
    # A bundle cannot hold the files of another worktree, nor of a repository within this one.
    git worktree list --porcelain | sed -n '2,$s/^worktree //p' | while IFS= read -r folder; do
        if [ -e "$folder/.git" ]; then (cd "$folder" && inspect HEAD --not --branches --remotes && refuse_work); fi
    done
    find . -path ./.git -prune -o -name .git -prune -print | while IFS= read -r found; do
        folder=${found%/.git}
        if ! git check-ignore -q -- "$folder" && ! grep -qs /worktrees/ "$found"; then
            (cd "$folder" && inspect --all --not --remotes && refuse_work)
        fi
    done
    inspect_checkout
    if [ -n "$uncommitted$unpushed" ]; then
        # An index with conflicts cannot be written as a tree. The files then hold both sides.
        if tree=$(git write-tree 2>/dev/null); then snapshot index "$tree"; fi
        index=$(git rev-parse --absolute-git-dir)/saved-index
        rm -f "$index" "$index.lock"
        # The entries are copied without the marks that hide a file's changes.
        git ls-files -sz | GIT_INDEX_FILE=$index git update-index -z --index-info
        GIT_INDEX_FILE=$index git add -A
        tree=$(GIT_INDEX_FILE=$index git write-tree)
        snapshot files "$tree"
        number=0
        for stash in $(git stash list --format=%H); do
            git update-ref "refs/saved/stash/$((number = number + 1))" "$stash"
        done
        git bundle create -q - --exclude=refs/stash --exclude='refs/remotes/*' --all --not --remotes=origin >&3
        forget_snapshots
    fi
    ;;
remove)
    delete "$checkout.old"
    mv "$checkout" "$checkout.old"
    delete "$checkout.old"
    ;;
esac
