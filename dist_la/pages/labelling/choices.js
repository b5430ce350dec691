// What the list of classes offers for a typed text. Typing only ever changes this offer, and labels nothing.

const MOST_CHOICES = 200;

// Returns the `names` to list, the one of them that Enter takes (`chosen`, maybe none), and a `remark` on the text.
function offerFor(text, place) {
  const classes = allClasses();
  if (!text) {
    const chosen = work.answers[place] || items[place].label || items[place].guess;
    const shown = [chosen, items[place].guess];
    return { names: classes.filter((name, at) => at < MOST_CHOICES || shown.includes(name)), chosen };
  }
  const named = classNamed(text, classes);
  const keyed = /^[1-9]\d*$/.test(text) && hasKeys() ? work.slots[text - 1] : null;
  const objection = named ? null : objectionTo(text, classes);
  const asTyped = objection ? null : (named ?? text);
  const names = [...new Set([keyed, asTyped, ...completions(text, classes)])].filter(Boolean);
  if (named || keyed) return { names, chosen: named ?? keyed };
  if (objection) return { names, remark: objection };
  if (isNumber(text) && !classes.every(isNumber)) {
    return { names, remark: `No class has the number ${text}. To make a class of that name, choose it in the list.` };
  }
  return { names, chosen: text }; // never a longer name: `bee` must not become `beetle`
}

// The classes whose names hold `text`, first those that start with it.
function completions(text, classes) {
  const part = plainSpelling(text).toLowerCase();
  const start = (name) => plainSpelling(name).toLowerCase().indexOf(part);
  const found = [...classes.filter((name) => start(name) === 0), ...classes.filter((name) => start(name) > 0)];
  return found.slice(0, MOST_CHOICES);
}
